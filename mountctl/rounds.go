package mountctl

import (
	"errors"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
)

// A round is a point that every live node reaches before any goes on. Each node makes one call for it, to
// the chair: the lowest node that it does not know to be dead. Every node can chair, and a node that has
// reached a round has passed the earlier ones, so a chair that dies is simply replaced.
type round int

const (
	roundMounted round = iota + 1
	roundStopped       // nobody writes any more
	roundStored        // everything is durable, or has failed
	roundGone          // nobody needs a peer any more
	rounds
)

type arrival struct {
	Round   round
	Verdict verdict
	Peek    bool // do not wait for the others
}

type passage struct {
	Complete bool
	Verdict  verdict
}

type chair struct {
	wire     *wire.Endpoint
	nodes    int
	patience time.Duration
	conclude func(round, *verdict) // runs once for each round, before anyone is let go

	mu      sync.Mutex
	reached []round
	tallies [rounds]tally
}

type tally struct {
	next    int // the nodes before it have arrived or died
	verdict verdict
	done    chan struct{} // nil until someone arrives
	closing bool
}

func newChair(e *wire.Endpoint, nodes int, patience time.Duration, conclude func(round, *verdict)) *chair {
	c := &chair{wire: e, nodes: nodes, patience: patience, conclude: conclude, reached: make([]round, nodes)}
	methodArrive.Serve(e, c.arrive)
	e.OnDead(func(int) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.count()
	})
	return c
}

// attend takes this node through a round.
func (c *chair) attend(a arrival) (passage, error) {
	for node := 0; ; node++ {
		if c.wire.Dead(node) {
			continue
		}
		p, err := methodArrive.Call(c.wire, node, a)
		// After the last round the others exit, so none would take the chair.
		if !errors.Is(err, wire.ErrDead) || a.Round == roundGone {
			return p, err
		}
	}
}

func (c *chair) arrive(from int, a arrival) (passage, error) {
	if from < 0 || a.Round < roundMounted || a.Round >= rounds {
		return passage{}, errors.New("no such round")
	}
	c.mu.Lock()
	t := &c.tallies[a.Round]
	if t.done == nil {
		t.done = make(chan struct{})
		go c.chase(a.Round, t.done)
	}
	if !t.closing {
		t.verdict.merge(a.Verdict)
	}
	c.reached[from] = max(c.reached[from], a.Round)
	c.count()
	complete := t.closing
	c.mu.Unlock()
	if a.Peek {
		return passage{Complete: complete}, nil
	}
	<-t.done
	return passage{true, t.verdict}, nil
}

// count closes the rounds that nobody is missing from.
func (c *chair) count() {
	for r := roundMounted; r < rounds; r++ {
		t := &c.tallies[r]
		if t.done == nil || t.closing {
			continue
		}
		for t.next < c.nodes && (c.reached[t.next] >= r || c.wire.Dead(t.next)) {
			t.next++
		}
		if t.closing = t.next == c.nodes; t.closing {
			t.verdict.merge(verdict{Dead: c.absent(r)})
			go func() {
				c.conclude(r, &t.verdict)
				close(t.done)
			}()
		}
	}
}

func (c *chair) absent(r round) (nodes []int) {
	for node, reached := range c.reached {
		if reached < r {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// chase pings the nodes that keep a round waiting. The ring of heartbeats would find a whole rack of dead
// nodes only one at a time.
func (c *chair) chase(r round, done <-chan struct{}) {
	for pause := c.patience / 20; ; pause = c.patience / 2 {
		select {
		case <-done:
			return
		case <-time.After(pause):
		}
		c.mu.Lock()
		absent := c.absent(r)
		c.mu.Unlock()
		var pings sync.WaitGroup
		for _, node := range absent {
			pings.Go(func() { _ = c.wire.Ping(node) }) // a death is counted where it is announced
		}
		pings.Wait()
	}
}

// askAll calls a method on every node at once.
func askAll[Req, Rep any](e *wire.Endpoint, nodes int, m wire.Method[Req, Rep], req Req) ([]Rep, []error) {
	replies, errs := make([]Rep, nodes), make([]error, nodes)
	var calls sync.WaitGroup
	for node := range nodes {
		calls.Go(func() { replies[node], errs[node] = m.Call(e, node, req) })
	}
	calls.Wait()
	return replies, errs
}
