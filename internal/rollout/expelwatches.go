package rollout

import (
	"context"
	"errors"
	"fmt"

	"github.com/kubeletca/kubelet-ca/internal/kube"
	"github.com/kubeletca/kubelet-ca/internal/kube/ban"
	"github.com/kubeletca/kubelet-ca/internal/text"
)

var errUnrestricted = errors.New("NodeRestriction is off, so any worker can pose as kube-apiserver's host")

func (e *expelling) seenOut(ctx context.Context) error {
	if e.unrestricted {
		return errUnrestricted
	}
	return e.ban.SeenOut(ctx, e.Client)
}

// planEndOfWatches restarts every kube-apiserver, since each checks a watch's rights only when it begins.
func (e *expelling) planEndOfWatches(ctx context.Context) {
	jobs, err := e.restartsOfAPIServers(ctx)
	var run *runner
	if err == nil {
		run, err = e.newRunner(ctx)
	}
	if err != nil {
		e.plan.leave("the node's open watches: %v; restart every kube-apiserver yourself", err)
		return
	}
	e.plan.add(func(ctx context.Context) error {
		if !e.cutOff {
			e.plan.leave("kube-apiserver was not restarted, since the node may be able to open its watches again")
			return errLeft
		}
		if err := e.Settle(ctx); err != nil {
			return err
		}
		if err := run.runAll(ctx, e.plan, jobs, 1); err != nil {
			return err
		}
		err := e.persist(ctx, e.Timeout, func() error {
			err := e.ban.CheckWatches(ctx, e.Client)
			if errors.Is(err, ban.ErrUnseen) {
				return final{err}
			}
			return err
		})
		if err != nil {
			e.plan.leave("the node's open watches: %v", err)
			return errLeft
		}
		// An API server that has just started refuses for a moment.
		return e.persist(ctx, e.Timeout, func() error { return ban.Put(ctx, e.Client, e.ban) })
	}, "End its open watches, by restarting kube-apiserver on %s, one at a time", text.Count(len(jobs), "host"))
	e.plan.writes(hostWrites(jobs, run.image)...)
}

func (e *expelling) restartsOfAPIServers(ctx context.Context) (jobs []job, _ error) {
	programs, unseen, err := e.findAPIServers(ctx, e.Node)
	if err != nil {
		return nil, err
	}
	if unseen != "" {
		return nil, errors.New(unseen)
	}
	if e.unrestricted {
		return nil, errUnrestricted
	}
	for _, p := range programs {
		if !kube.IsMirror(p.Pod) {
			return nil, fmt.Errorf("%s is not a static Pod", p)
		}
		jobs = append(jobs, restartOf(p))
	}
	return jobs, nil
}
