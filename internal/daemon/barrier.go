package daemon

import (
	"errors"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/wire"
)

// A round is a point that every live node reaches before any goes on. Each node makes one call for it, to
// the coordinator: the lowest node that it does not know to be dead. Every node can coordinate, and a node
// that has reached a round has passed the earlier ones, so a coordinator that dies is simply replaced.
type round int

const (
	roundMounted round = iota + 1
	roundStopped       // nobody writes any more
	roundStored        // everything is durable, or has failed
	roundGone          // nobody needs a peer any more
	rounds
)

type barrierRequest struct {
	Round    round
	Problems problems
	Peek     bool // do not wait for the others
}

type barrierReply struct {
	Complete bool
	Problems problems
}

// A barrier takes this node through the rounds, and counts the nodes that arrive when it is the coordinator.
type barrier struct {
	wire        *wire.Endpoint
	nodes       int
	peerTimeout time.Duration
	conclude    func(round, *problems) // runs once for each round, before anyone is let go

	mu      sync.Mutex
	reached []round
	states  [rounds]roundState
}

type roundState struct {
	next     int // the nodes before it have arrived or died
	problems problems
	done     chan struct{} // nil until someone arrives
	closing  bool
}

func newBarrier(e *wire.Endpoint, nodes int, peerTimeout time.Duration, conclude func(round, *problems)) *barrier {
	b := &barrier{wire: e, nodes: nodes, peerTimeout: peerTimeout, conclude: conclude, reached: make([]round, nodes)}
	methodArrive.Serve(e, b.arrive)
	e.OnDead(func(int) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.closeRounds()
	})
	return b
}

// wait takes this node through a round.
func (b *barrier) wait(a barrierRequest) (barrierReply, error) {
	for node := 0; ; node++ {
		if b.wire.Dead(node) {
			continue
		}
		p, err := methodArrive.Call(b.wire, node, a)
		// After the last round the others exit, so none would take over as coordinator.
		if !errors.Is(err, wire.ErrDead) || a.Round == roundGone {
			return p, err
		}
	}
}

func (b *barrier) arrive(from int, a barrierRequest) (barrierReply, error) {
	if from < 0 || a.Round < roundMounted || a.Round >= rounds {
		return barrierReply{}, errors.New("no such round")
	}
	b.mu.Lock()
	t := &b.states[a.Round]
	if t.done == nil {
		t.done = make(chan struct{})
		go b.remindAbsent(a.Round, t.done)
	}
	if !t.closing {
		t.problems.merge(a.Problems)
	}
	b.reached[from] = max(b.reached[from], a.Round)
	b.closeRounds()
	complete := t.closing
	b.mu.Unlock()
	if a.Peek {
		return barrierReply{Complete: complete}, nil
	}
	<-t.done
	return barrierReply{true, t.problems}, nil
}

// closeRounds ends the rounds that nobody is missing from.
func (b *barrier) closeRounds() {
	for r := roundMounted; r < rounds; r++ {
		t := &b.states[r]
		if t.done == nil || t.closing {
			continue
		}
		for t.next < b.nodes && (b.reached[t.next] >= r || b.wire.Dead(t.next)) {
			t.next++
		}
		if t.closing = t.next == b.nodes; t.closing {
			t.problems.merge(problems{Dead: b.absent(r)})
			go func() {
				b.conclude(r, &t.problems)
				close(t.done)
			}()
		}
	}
}

func (b *barrier) absent(r round) (nodes []int) {
	for node, reached := range b.reached {
		if reached < r {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// remindAbsent calls the nodes that keep a round waiting. The ring of heartbeats would find a whole rack of dead
// nodes only one at a time.
func (b *barrier) remindAbsent(r round, done <-chan struct{}) {
	for pause := b.peerTimeout / 20; ; pause = b.peerTimeout / 2 {
		select {
		case <-done:
			return
		case <-time.After(pause):
		}
		b.mu.Lock()
		absent := b.absent(r)
		b.mu.Unlock()
		var calls sync.WaitGroup
		for _, node := range absent {
			calls.Go(func() { _, _ = methodRemind.Call(b.wire, node, r) }) // a death is counted where it is announced
		}
		calls.Wait()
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
