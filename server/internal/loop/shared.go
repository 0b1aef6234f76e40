package loop

import (
	"context"
	"sync"
)

// A Shared lets callers that wait together share one read. Each gets the result of a read that began after it asked.
type Shared[Question, Answer any] struct {
	// Read answers some questions at once. It must set its own time limit, since no one caller's leaving ends it.
	Read func(context.Context, []Question) (Answer, error)

	mu      sync.Mutex
	next    *round[Question, Answer]
	reading bool
}

type round[Question, Answer any] struct {
	questions []Question
	done      chan struct{}
	answer    Answer
	err       error
}

// Ask waits for the next read.
func (s *Shared[Question, Answer]) Ask(ctx context.Context, question Question) (Answer, error) {
	s.mu.Lock()
	if s.next == nil {
		s.next = &round[Question, Answer]{done: make(chan struct{})}
	}
	r := s.next
	r.questions = append(r.questions, question)
	if !s.reading {
		s.reading = true
		go s.readAll(context.WithoutCancel(ctx))
	}
	s.mu.Unlock()

	select {
	case <-r.done:
		return r.answer, r.err
	case <-ctx.Done():
		var none Answer
		return none, ctx.Err()
	}
}

func (s *Shared[Question, Answer]) readAll(ctx context.Context) {
	for r := s.take(); r != nil; r = s.take() {
		r.answer, r.err = s.Read(ctx, r.questions)
		close(r.done)
	}
}

func (s *Shared[Question, Answer]) take() *round[Question, Answer] {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.next
	s.next = nil
	s.reading = r != nil
	return r
}
