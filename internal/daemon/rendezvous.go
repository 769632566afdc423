package daemon

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/state"
)

// A backoff paces the looks at the state directory: quick for a job that starts at once, and gentle on
// the metadata server when thousands of daemons wait.
type backoff struct{ start time.Time }

func (b backoff) next() <-chan time.Time {
	pause := min(2*time.Millisecond+time.Since(b.start)/8, time.Second)
	return time.After(pause/2 + rand.N(pause))
}

// openAttempt is an attempt that daemons can join.
type openAttempt struct {
	*state.Attempt
	state.Rendezvous
}

// newestAttempt passes over attempts whose node 0 is known to be dead. It returns nil if there is no other.
func newestAttempt(top *backing.Dir, job, run string) (found *openAttempt, err error) {
	attempts, err := state.Attempts(top, job)
	for _, a := range attempts {
		if found == nil {
			r, ok := a.Rendezvous()
			if running, known := r.Leader.Running(); ok && r.Run == run && (running || !known) {
				found = &openAttempt{a, r}
				continue
			}
		}
		_ = a.Close() // it was only read
	}
	if err != nil && found == nil {
		return nil, stateError(err)
	}
	return found, nil
}

// awaitAttempt waits for node 0.
func awaitAttempt(ctx context.Context, top *backing.Dir, job, run string) (*openAttempt, error) {
	for pace := (backoff{time.Now()}); ; {
		if o, err := newestAttempt(top, job, run); o != nil || err != nil {
			return o, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-pace.next():
		}
	}
}

func stateError(err error) error {
	if errors.Is(err, state.ErrUntrusted) {
		return exit.Errorf(exit.Unable, "the job's state cannot be trusted: %w; remove it, or choose another --job or --state", err)
	}
	return exit.Errorf(exit.Unable, "cannot keep the job's state: %w; give --state DIR, a directory that all nodes can write to", err)
}

// leaderLives asks the kernel where node 0 is on this machine, and otherwise tries its port.
func leaderLives(r state.Rendezvous) bool {
	if running, known := r.Leader.Running(); known || r.Addr == "" {
		return running
	}
	conn, err := net.DialTimeout("tcp", r.Addr, time.Second)
	if err == nil {
		_ = conn.Close() // nothing was sent
	}
	return err == nil
}

// disagreement names the settings in which a daemon differs from node 0.
func disagreement(c *Config, theirs map[string]string) error {
	var differences []string
	ours := c.sharedSettings()
	for _, name := range slices.Sorted(maps.Keys(ours)) {
		if ours[name] != theirs[name] {
			differences = append(differences, fmt.Sprintf("%s is %s here and %s there", name, ours[name], theirs[name]))
		}
	}
	if differences == nil {
		return nil
	}
	return exit.Errorf(exit.Usage, "node %d differs from node 0 of job %s: %s; start all daemons alike",
		c.Node, c.Job, strings.Join(differences, ", "))
}
