package wire

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// Silence is counted in ticks and not read off the clock, so a daemon that was itself stopped or starved
// does not wake to find all its peers overdue.
const (
	ticksPerTimeout = 20
	pingTicks       = 2
	idlePingTicks   = 5 // while nothing waits for the peer
	deadTicks       = 18
	goodbyeTicks    = 2 // lets replies on other connections arrive
)

var (
	methodPing  = NewMethod[None, None]("wire.ping")
	methodDeath = NewMethod[int, None]("wire.death")
)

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
	if e.checkNode(node) != nil {
		return false
	}
	p := e.peers[node-Supervisor].Load()
	return p != nil && p.dead.Load()
}

// Ping waits until the node answers or is dead.
func (e *Endpoint) Ping(node int) error {
	_, err := methodPing.Call(e, node, None{})
	return err
}

// Watch keeps heartbeats going to a node. One that has no address must watch this node in turn.
func (e *Endpoint) Watch(node int) {
	if e.checkNode(node) == nil {
		e.peer(node).watched.Store(true)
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
		now, neighbour := e.ticks.Add(1), e.next(1)
		for i := range e.peers {
			if p := e.peers[i].Load(); p != nil && p.node != e.cfg.Node && !p.dead.Load() {
				p.check(p == neighbour)
				p.closeIdle(now)
			}
		}
	}
}

// next returns the first live, known peer at least distance nodes further round the ring.
func (e *Endpoint) next(distance int) *peer {
	for ; distance < e.cfg.Nodes && e.cfg.Node != Supervisor; distance++ {
		if node := (e.cfg.Node + distance) % e.cfg.Nodes; !e.Dead(node) && e.knows(node) {
			return e.peer(node)
		}
	}
	return nil
}

// check runs once a tick. A call from a peer does not show that the peer can be reached, so it counts only when
// there is no address at which to ask.
func (p *peer) check(neighbour bool) {
	known := p.e.knows(p.node)
	heard, called := p.heard.Swap(false), p.called.Swap(false)
	awaited := p.awaited.Load() > 0
	needed := awaited || neighbour || p.watched.Load() && (known || p.incarnation.Load() != nil)
	if p.unacknowledged() > maxUnacknowledged {
		p.ping() // which carries the acknowledgements
	}
	if !needed || heard || called && !known {
		p.silent.Store(0)
		return
	}
	silent := p.silent.Add(1)
	if c := p.client.Load(); silent == stallTicks && c != nil && len(p.e.addrsOf(p.node)) > 1 {
		c.close() // there is still time to try another link
	}
	switch {
	case p.left.Load() && silent >= goodbyeTicks && p.trouble.Load() != nil:
		p.declareDead(errors.New("it has left the job"), false)
	case silent >= deadTicks:
		cause := fmt.Errorf("no answer within %v", p.e.cfg.PeerTimeout)
		if err := p.trouble.Load(); err != nil {
			cause = fmt.Errorf("%w: %w", cause, *err)
		}
		p.declareDead(cause, true)
		p.e.pingAll()
	case known && (p.left.Load() || awaited && silent >= pingTicks || silent >= idlePingTicks):
		p.ping()
	}
}

// pingAll pings every peer after one has fallen silent. If a switch has failed, or it is this node that is
// cut off, the rest then die together and not one timeout after another.
func (e *Endpoint) pingAll() {
	if e.cfg.Node == Supervisor || e.leaving.Load() {
		return
	}
	for node := range e.cfg.Nodes {
		if e.knows(node) && !e.Dead(node) {
			e.peer(node).ping()
		}
	}
}

func (p *peer) ping() {
	if p.pinging.Swap(true) {
		return
	}
	p.e.tasks.Go(func() {
		_ = p.e.Ping(p.node) // a reply is noted where it arrives
		p.pinging.Store(false)
	})
}

// declareDead fails the calls to the peer and closes its connections. It is never admitted again.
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
			e.tasks.Go(func() { _, _ = methodDeath.Call(e, p.node, dead) }) // fails only by another death
		}
	}
}

func (e *Endpoint) hearOfDeath(from, dead int) (None, error) {
	if e.checkNode(dead) == nil && dead != e.cfg.Node {
		e.peer(dead).declareDead(fmt.Errorf("reported by node %d", from), true)
	}
	return None{}, nil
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
