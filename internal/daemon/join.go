package daemon

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/state"
	"github.com/lexfs/lexfs/internal/version"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle"
)

const (
	// maxDamage keeps the answer to a hello within one message. Files beyond it keep their old records
	// even when they are written again.
	maxDamage = 2500

	// staleGrace is how long a requeued job's node 0 may take to replace the rendezvous of an attempt that
	// died on another machine, and whose port something else now answers.
	staleGrace = 3 * time.Second

	// slowJoin is when a daemon says what it is waiting for.
	slowJoin = 5 * time.Second
)

// hello is node 0's answer to a daemon's first call.
type hello struct {
	Damage state.Damage
	Probes []state.Probe
}

// join returns when every node has an engine that is ready for calls, and this node can reach them.
func (d *Daemon) join(ctx context.Context) error {
	c := &d.cfg
	listen, err := d.listenAddr()
	if err != nil {
		return err
	}
	me := joinRequest{Host: site.NodeName(), MountTable: site.MountTable(), Mountpoint: c.Mountpoint}
	if c.Node == 0 {
		var removeProbes func()
		if removeProbes, err = d.lead(listen); removeProbes != nil {
			defer removeProbes()
		}
	} else if err = d.follow(ctx, listen); err == nil {
		d.objection = cmp.Or(d.objection, d.checkProbes(ctx))
	}
	if d.objection != nil {
		me.Objection = d.objection.Error()
	}
	if err != nil {
		return err
	}
	c.Log.Info().Str("job", c.Job).Int("nodes", c.Nodes).Str("addr", d.wire.FirstAddr()).Str("addrs", d.wire.Addr()).Msg("joining")

	giveUp := func() { _ = d.wire.Close() }
	if c.Node == 0 {
		giveUp = func() { d.addresses.abandon(func([]int) error { return context.Cause(ctx) }) }
		defer time.AfterFunc(c.JoinTimeout, func() { d.addresses.abandon(d.neverCame) }).Stop()
		defer time.AfterFunc(slowJoin, func() {
			if missing := d.addresses.awaited(); len(missing) > 0 {
				c.Log.Info().Msg("waiting for " + report.NodeList(missing))
			}
		}).Stop()
		d.wire.OnDead(func(node int) {
			d.addresses.abandon(func([]int) error { return fmt.Errorf("node %d died while the others were joining", node) })
		})
	}
	stop := context.AfterFunc(ctx, giveUp)
	me.Addr = d.wire.Addr()
	addrs, err := methodJoin.Call(d.wire, 0, me)
	if !stop() && c.Node != 0 {
		err = context.Cause(ctx)
	}
	if err != nil {
		// Node 0 prints its reason once for the whole job.
		d.reported.Store(c.Run != "" && c.Node != 0 && ctx.Err() == nil && !errors.Is(err, wire.ErrDead))
		return exit.Errorf(exit.Unable, "job %s did not start: %w", c.Job, err)
	}
	d.wire.Join(addrs)
	return nil
}

func (d *Daemon) neverCame(missing []int) error {
	return fmt.Errorf("%s of %d never came within %v; check that each has a daemon with this --job, sees %s and can reach %s, or raise --join-timeout",
		report.NodeList(missing), d.cfg.Nodes, d.cfg.JoinTimeout, d.top.Path(), d.wire.Addr())
}

func (d *Daemon) listenAddr() (string, error) {
	c := &d.cfg
	switch {
	case strings.HasPrefix(c.Listen, "@"): // a socket with no port, for a supervisor on this machine
		return c.Listen, nil
	case c.Nodes == 1 && c.Run == "" && c.Listen == "":
		return "", nil
	}
	addrs, err := site.ListenAddrs(c.Listen, c.Interface)
	// Every node's addresses, with ports of five digits, must fit in the one message that answers the join of `lexfs run`.
	for len(addrs) > 1 && c.Nodes*(len(strings.Join(addrs, ","))+4*len(addrs)+4) >= wire.MaxHead {
		addrs = addrs[:len(addrs)-1]
	}
	return strings.Join(addrs, ","), err
}

func (d *Daemon) listen(addr string, secret []byte) (err error) {
	c := &d.cfg
	d.wire, err = wire.Listen(wire.Config{
		Job: c.Job, Node: c.Node, Nodes: c.Nodes, Secret: secret, Version: version.String(), Encrypt: c.Encrypt,
		Listen: addr, PeerTimeout: c.PeerTimeout, Receive: shuffle.ReceiveShare(c.Memory), Log: c.Log,
	})
	if err != nil {
		return exit.Errorf(exit.Unable, "node %d cannot listen for its peers: %w; choose another --listen or --interface", c.Node, err)
	}
	methodJoin.Serve(d.wire, func(from int, req joinRequest) (map[int]string, error) {
		d.wire.SetPeer(from, req.Addr)
		d.addresses.enter(from, req)
		if err := d.addresses.wait(); err != nil {
			return nil, err
		}
		return d.wire.AddrsFor(from), nil
	})
	return nil
}

// lead is node 0's part of joining: it starts an attempt and publishes the rendezvous.
func (d *Daemon) lead(listen string) (removeProbes func(), err error) {
	c := &d.cfg
	if err := d.retireOldAttempts(); err != nil {
		return nil, err
	}
	d.readOtherJobs()
	secret := make([]byte, 32)
	rand.Read(secret)
	if err := d.listen(listen, secret); err != nil {
		return nil, err
	}
	if d.attempt, err = state.Begin(d.top, c.Job); err != nil {
		return nil, stateError(err)
	}
	if err := d.assemble(); err != nil {
		return nil, err
	}
	r := state.Rendezvous{Nodes: c.Nodes, Terms: c.sharedSettings(), Run: c.Run, Addr: d.wire.FirstAddr(), Addrs: d.wire.Addr(), Secret: secret}
	if removeProbes, err = d.makeProbes(); err == nil {
		// Registering the handler only now is what orders its reads after the last change to the answer.
		methodHello.Serve(d.wire, func(int, none) (hello, error) { return d.hello, nil })
		err = d.attempt.Publish(r)
	}
	if err != nil {
		err = stateError(err)
	}
	return removeProbes, err
}

// retireOldAttempts withdraws the rendezvous of this job's dead attempts, and refuses to start beside a live one.
func (d *Daemon) retireOldAttempts() error {
	attempts, err := state.Attempts(d.top, d.cfg.Job)
	if err != nil {
		err = stateError(err)
	}
	for _, a := range attempts {
		if r, ok := a.Rendezvous(); ok && leaderLives(r) {
			err = exit.Errorf(exit.Unable, "job %s is already running in %s: its node 0 is process %d on %s; end it, or choose another --job",
				d.cfg.Job, d.top.Path(), r.Leader.Pid, r.Leader.Host)
		} else if ok {
			a.Withdraw()
		}
		_ = a.Close() // nothing was written
	}
	return err
}

// readOtherJobs reads what other jobs have recorded here. Only node 0 does, and tells the rest.
func (d *Daemon) readOtherJobs() {
	log := d.cfg.Log
	ev, err := state.RecordsIn(d.top)
	if err != nil {
		log.Debug().Err(err).Msg("cannot look for other jobs")
	}
	if len(ev.Running) > 0 {
		log.Warn().Strs("jobs", ev.Running).Msg("other jobs seem to be using this directory; two jobs must not write to the same file")
	}
	d.hello.Damage = ev.Damage()
	if slices.ContainsFunc(ev.Records, func(r state.Record) bool { return !r.Live }) {
		log.Warn().Msg("an earlier job left files here that may be incomplete; `lexfs check` names them")
	}
	room := maxDamage
	maps.DeleteFunc(d.hello.Damage, func(_ uint64, marks []string) bool { room -= len(marks); return room < 0 })
}

// follow is the other nodes' part. The rendezvous that they find first may be that of a dead attempt.
func (d *Daemon) follow(ctx context.Context, listen string) error {
	c := &d.cfg
	ctx, cancel := context.WithTimeoutCause(ctx, c.JoinTimeout, fmt.Errorf(
		"node 0 never came within %v; check that it has a daemon with this --job and sees %s, or raise --join-timeout", c.JoinTimeout, d.top.Path()))
	defer cancel()
	defer time.AfterFunc(slowJoin, func() { d.progress().Str("job", c.Job).Str("state", d.top.Path()).Msg("waiting for node 0") }).Stop()
	for {
		o, err := awaitAttempt(ctx, d.top, c.Job, c.Run)
		if err != nil {
			return exit.Errorf(exit.Unable, "job %s did not start: %w", c.Job, err)
		}
		accepted, err := d.greet(ctx, o, listen)
		if accepted {
			d.attempt = o.Attempt
			return d.assemble()
		}
		_ = o.Close() // it was only read
		if d.wire != nil {
			_, d.wire = d.wire.Close(), nil
		}
		if err != nil {
			return err
		}
	}
}

// greet calls the node 0 of an attempt. It gives up without an error when a newer attempt replaces that one.
func (d *Daemon) greet(ctx context.Context, o *openAttempt, listen string) (accepted bool, err error) {
	c := &d.cfg
	c.Log.Debug().Str("attempt", o.Name).Str("leader", o.Addr).Msg("found a rendezvous")
	var answer hello
	greeted := make(chan error, 1)
	refusal := disagreement(c, o.Terms)
	if refusal == nil {
		if err := d.listen(listen, o.Secret); err != nil {
			return false, err
		}
		d.wire.SetPeer(0, cmp.Or(o.Addrs, o.Addr))
		go func(e *wire.Endpoint) {
			var err error
			answer, err = methodHello.Call(e, 0, none{})
			greeted <- err
		}(d.wire)
	}
	_, local := o.Leader.Running()
	for pace := (backoff{time.Now()}); ; {
		select {
		case err := <-greeted:
			if err == nil {
				d.hello = answer
				return true, nil
			}
			refusal = exit.Errorf(exit.Unable, "node %d cannot join job %s at %s: %w; %s", c.Node, c.Job, o.Addr, err, adviceOn(err))
		case <-ctx.Done():
			if refusal != nil {
				return false, refusal
			}
			return false, exit.Errorf(exit.Unable, "job %s did not start: %w", c.Job, context.Cause(ctx))
		case <-pace.next():
		}
		newest, err := newestAttempt(d.top, c.Job, c.Run)
		if newest != nil {
			_ = newest.Close() // it was only read
		}
		if newest == nil || newest.Name != o.Name {
			return false, err
		}
		if refusal != nil && (local || time.Since(pace.start) > staleGrace) && leaderLives(o.Rendezvous) {
			return false, refusal
		}
	}
}

// adviceOn tells a node 0 that refused this daemon from one that could not be reached.
func adviceOn(err error) string {
	if errors.Is(err, wire.ErrRefused) {
		return "give each daemon a --node of its own; one cannot take the place of another, so after a death start the whole job again"
	}
	return "check that the nodes can reach each other there, or choose another --interface"
}
