package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/version"
	"github.com/lexfs/lexfs/internal/wire"
)

// Supervisor is the connection of `lexfs run` to the daemons of its job. It is no node itself.
type Supervisor struct {
	job  *openAttempt
	wire *wire.Endpoint
}

// Placement says where a daemon runs.
type Placement struct {
	Host string // as the kernel has it
	Name string // as the scheduler has it
	Addr string

	// NoHelper says why the mount is in a user namespace. It is empty if the mount is not.
	NoHelper string
}

// FindJob waits until node 0 of the daemons that were started with this --job and --run has published its
// address in top.
func FindJob(ctx context.Context, top *backing.Dir, job, run string) (*Supervisor, error) {
	o, err := awaitAttempt(ctx, top, job, run)
	if err != nil {
		return nil, err
	}
	return &Supervisor{job: o}, nil
}

// Connect waits until every node has mounted, and returns where the daemons are. If the daemons are meant to be
// this very program, it refuses another version.
func (s *Supervisor) Connect(ctx context.Context, peerTimeout time.Duration, sameProgram bool, log zerolog.Logger) (places []Placement, err error) {
	o := s.job
	release := o.Terms[settingVersion]
	if sameProgram {
		release = version.String()
	}
	s.wire, err = wire.Listen(wire.Config{
		Job: o.Job, Node: wire.Supervisor, Nodes: o.Nodes, Secret: o.Secret, Version: release, Encrypt: o.Terms[settingEncrypt] == "true",
		PeerTimeout: peerTimeout, Log: log,
	})
	if err != nil {
		return nil, err
	}
	s.wire.Leaving() // this silences its log of deaths: the daemons log them, and Stop names them
	s.wire.SetPeer(0, cmp.Or(o.Addrs, o.Addr))
	stop := context.AfterFunc(ctx, func() { _ = s.wire.Close() })
	addrs, err := methodJoin.Call(s.wire, 0, joinRequest{})
	s.wire.Join(addrs)
	places, errs := askAll(s.wire, len(addrs), methodReady, none{})
	if !stop() {
		return nil, context.Cause(ctx)
	}
	return places, cmp.Or(append([]error{err}, errs...)...)
}

// OnDead watches every daemon, and calls f for each one that dies or stops answering.
func (s *Supervisor) OnDead(f func(node int)) {
	s.wire.OnDead(f)
	for node := range s.job.Nodes {
		s.wire.Watch(node)
	}
}

// Signal has every daemon do what it does on a signal: record the files that are open, and start a sync.
func (s *Supervisor) Signal() {
	askAll(s.wire, s.job.Nodes, methodSignal, none{}) // Stop reports the dead
}

// AwaitFailure returns true at the job's first failure or death, and false if the job ends without one.
func (s *Supervisor) AwaitFailure() bool {
	failed, err := methodAwaitFailure.Call(s.wire, 0, none{})
	return failed || err != nil
}

// Sync makes all of the job's data durable.
func (s *Supervisor) Sync() error {
	v, err := methodSync.Call(s.wire, 0, none{})
	v.addError(0, err)
	return v.err()
}

// Status returns a snapshot of every live daemon.
func (s *Supervisor) Status() []report.Node { return gatherStatus(s.wire, s.job.Nodes) }

// Stop tells the daemons to leave, and returns the last snapshot of each that lived to the end. The error is
// nil only if everything written is stored.
func (s *Supervisor) Stop(succeeded, signalled bool) (statuses []report.Node, dead []int, err error) {
	nodes := s.job.Nodes
	var v problems
	gotSignal, errs := askAll(s.wire, nodes, methodEnded, none{})
	for node, err := range errs {
		if !errors.Is(err, wire.ErrDead) { // deaths show in the replies below
			v.addError(node, err)
		}
	}
	if succeeded && (signalled || slices.Contains(gotSignal, true)) {
		askAll(s.wire, nodes, methodForgive, none{}) // failing leaves the files suspect
	}
	replies, errs := make([]leaveReply, nodes), make([]error, nodes)
	var calls sync.WaitGroup
	for node := range nodes {
		calls.Go(func() {
			replies[node], errs[node] = methodLeave.Call(s.wire, node, none{})
			// A daemon stays until it is told that its reply has arrived, and may exit before it answers this.
			_, _ = methodExit.Call(s.wire, node, none{})
		})
	}
	calls.Wait()
	for node, reply := range replies {
		if errs[node] == nil {
			statuses = append(statuses, reply.Status)
			v.merge(reply.Problems)
		}
	}
	// Any one node's reply has the problems of all.
	if statuses == nil {
		for node := range nodes {
			v.Dead = append(v.Dead, node)
		}
		v.addRecords(s.job.Records())
		v.addError(0, fmt.Errorf("no daemon saw the end of the job: %w", errs[0]))
	}
	return statuses, v.Dead, v.err()
}

// Close removes the state that the daemons left, unless it records damaged files. They must have exited.
func (s *Supervisor) Close() {
	if s.wire != nil {
		_ = s.wire.Close() // it reports nothing
	}
	s.job.Remove()
	_ = s.job.Close() // it was only read
}
