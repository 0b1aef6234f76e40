package agent

import "context"

// Round is one round of Run, with no memory of earlier failures.
func (a *Agent) Round(ctx context.Context) error {
	_, err := (&runner{Agent: a}).round(ctx)
	return err
}
