package wire

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// ErrDead ends every call to a peer that has been declared dead. It wraps EIO.
var ErrDead = fmt.Errorf("daemon is dead: %w", syscall.EIO)

// Silence is counted in ticks and not read off the clock, so a daemon that was itself stopped or starved
// does not wake to find all its peers overdue.
const (
	ticksPerTimeout = 20
	pingTicks       = 2
	idlePingTicks   = 5 // while no call waits for the peer
	deadTicks       = 18
	goodbyeTicks    = 2 // lets replies on the other lanes arrive
)

type peer struct {
	e        *Endpoint
	node     int
	ctx      context.Context // ends with the peer or the endpoint; its cause is what calls return
	cancel   context.CancelCauseFunc
	links    [lanes]link
	sessions [lanes]session

	addr        atomic.Pointer[[]string]
	dials       atomic.Uint64
	incarnation atomic.Pointer[string]
	trouble     atomic.Pointer[error] // why the last dial failed

	awaited atomic.Int32 // ours, pending
	holding atomic.Int32 // our credit, that only its progress frees
	watched atomic.Bool
	heard   atomic.Bool // it has replied since the last tick
	called  atomic.Bool // it has sent a request since the last tick
	left    atomic.Bool
	pinging atomic.Bool
	dead    atomic.Bool
	silent  int // ticks; belongs to monitor

	mu        sync.Mutex
	pools     map[*Bulk]*pool
	served    map[slotID]*servedSlot
	failures  map[int]linkFailure
	stalls    int
	lastStall int64
}

func newPeer(e *Endpoint, node int) *peer {
	p := &peer{e: e, node: node, pools: map[*Bulk]*pool{}, served: map[slotID]*servedSlot{}, failures: map[int]linkFailure{}}
	p.ctx, p.cancel = context.WithCancelCause(e.ctx)
	for lane := range lanes {
		l := &p.links[lane]
		l.peer, l.lane, l.changed.L = p, lane, &l.mu
	}
	return p
}

func (p *peer) String() string {
	if p.node == Supervisor {
		return "lexfs run"
	}
	return fmt.Sprintf("node %d", p.node)
}

// OnDead has f called once for each dead peer, past ones too, on a goroutine that may block.
func (e *Endpoint) OnDead(f func(node int)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.onDead = append(e.onDead, f)
	for _, node := range e.deaths {
		go f(node)
	}
}

// Dead reports whether a node has been declared dead, which is for good.
func (e *Endpoint) Dead(node int) bool {
	p := e.peer(node)
	return p != nil && p.dead.Load()
}

// Ping waits until the node answers or is dead.
func (e *Endpoint) Ping(node int) error {
	_, _, err := e.Call(Call{To: node, Method: methodPing})
	return err
}

// Watch keeps heartbeats going to a node. One that has no address must watch this node in turn.
func (e *Endpoint) Watch(node int) {
	if p := e.peer(node); p != nil {
		p.watched.Store(true)
	}
}

// Leaving says that the job is ending: a peer's going is no longer logged, or told to the others.
func (e *Endpoint) Leaving() { e.leaving.Store(true) }

func (e *Endpoint) tick() time.Duration {
	return max(e.cfg.PeerTimeout/ticksPerTimeout, time.Millisecond)
}

func (e *Endpoint) monitor() {
	ticker := time.NewTicker(e.tick())
	defer ticker.Stop()
	for {
		select {
		case <-e.ctx.Done():
			return
		case <-ticker.C:
		}
		e.ticks.Add(1)
		neighbour := e.next(1)
		for _, p := range e.peers {
			if p.node != e.cfg.Node && !p.dead.Load() {
				p.check(p == neighbour)
				p.closeIdle(e.ticks.Load())
			}
		}
	}
}

// next returns the first live, known peer at least distance nodes further round the ring.
func (e *Endpoint) next(distance int) *peer {
	for ; distance < e.cfg.Nodes && e.cfg.Node != Supervisor; distance++ {
		if p := e.peer((e.cfg.Node + distance) % e.cfg.Nodes); !p.dead.Load() && p.addr.Load() != nil {
			return p
		}
	}
	return nil
}

// check runs once a tick. Only a reply shows that a peer can be reached; its own requests count when
// there is no address at which to ask.
func (p *peer) check(neighbour bool) {
	known := p.addr.Load() != nil
	heard, called := p.heard.Swap(false), p.called.Swap(false)
	awaited := p.awaited.Load() > 0 || p.holding.Load() > 0
	needed := awaited || neighbour || p.watched.Load() && (known || p.incarnation.Load() != nil)
	if !needed || heard || called && !known {
		p.silent = 0
		return
	}
	p.silent++
	switch {
	case p.left.Load() && p.silent >= goodbyeTicks:
		p.declareDead(errors.New("it has left the job"), false)
	case p.silent >= deadTicks:
		cause := fmt.Errorf("no answer within %v", p.e.cfg.PeerTimeout)
		if err := p.trouble.Load(); err != nil {
			cause = fmt.Errorf("%w: %w", cause, *err)
		}
		p.declareDead(cause, true)
		p.e.rollCall()
	case known && (awaited && p.silent >= pingTicks || p.silent >= idlePingTicks):
		p.ping()
	}
}

// rollCall pings every peer after one has fallen silent. If a switch has failed, or it is this node that is
// cut off, the rest then die together and not one timeout after another.
func (e *Endpoint) rollCall() {
	if e.cfg.Node == Supervisor || e.leaving.Load() {
		return
	}
	for _, p := range e.peers {
		if p.addr.Load() != nil && !p.dead.Load() {
			p.ping()
		}
	}
}

func (p *peer) ping() {
	if p.pinging.Swap(true) {
		return
	}
	p.e.tasks.run(func() {
		_ = p.e.Ping(p.node) // a reply is noted where it arrives
		p.pinging.Store(false)
	})
}

// declareDead is final: its calls fail, its connections close and it is never admitted again.
func (p *peer) declareDead(cause error, spread bool) {
	e := p.e
	if e.ctx.Err() != nil || p.dead.Swap(true) {
		return
	}
	// The cause is kept as text: its errno must not become that of the application's call.
	why := errors.New(cause.Error())
	if r, ok := errors.AsType[*refusal](cause); ok {
		why = r
	}
	p.cancel(fmt.Errorf("%s (%w): %w", p, why, ErrDead))
	if !e.leaving.Load() {
		e.cfg.Log.Error().Int("peer", p.node).Str("cause", cause.Error()).Msgf("%s is dead", p)
		if spread && p.node != Supervisor {
			e.spread(p.node)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.deaths = append(e.deaths, p.node)
	for _, f := range e.onDead {
		go f(p.node)
	}
}

// spread tells the nodes 1, 2, 4... further on, each of which does the same.
func (e *Endpoint) spread(dead int) {
	var told []*peer
	for distance := 1; distance < e.cfg.Nodes; distance *= 2 {
		if p := e.next(distance); p != nil && !slices.Contains(told, p) {
			told = append(told, p)
			e.tasks.run(func() { _, _ = Ask[int, struct{}](e, p.node, methodDeath, dead) }) // fails only by another death
		}
	}
}

func (e *Endpoint) hearOfDeath(from, dead int) (struct{}, error) {
	if p := e.peer(dead); p != nil && dead != e.cfg.Node {
		p.declareDead(fmt.Errorf("reported by node %d", from), true)
	}
	return struct{}{}, nil
}

// refusedUs is final, since the answer would not change. A node that the job has given up for dead gives
// up the job in turn, and tells nobody.
func (p *peer) refusedUs(r *refusal) {
	p.declareDead(r, false)
	if r.fenced && p.node != Supervisor && p.e.cfg.Node != Supervisor {
		for node := range p.e.cfg.Nodes {
			if node != p.e.cfg.Node {
				p.e.peer(node).declareDead(fmt.Errorf("%s has declared this daemon dead", p), false)
			}
		}
	}
}

// misbehaved buries a peer that broke the protocol, since sending the same again would not help.
func (p *peer) misbehaved() error {
	p.declareDead(errMalformed, true)
	return errMalformed
}
