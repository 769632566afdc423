package mountctl

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/state"
	"github.com/lexfs/lexfs/internal/version"
	"github.com/lexfs/lexfs/internal/wire"
)

// Plan describes a job to Start. Only Backing is required.
type Plan struct {
	Backing    string // {node} in it stands for a node's index, as in Mountpoint and State
	Mountpoint string // by default Backing itself, or a temporary directory for LocalNodes
	State      string
	Job        string

	LocalNodes  int
	Launcher    string
	Nodes, CPUs int // for a launcher; 0 means all

	PeerTimeout, JoinTimeout time.Duration

	Binary string    // by default this program
	Flags  []string  // further flags of `lexfs mount`; later ones win
	Stderr io.Writer // for the daemons' logs; by default this program's
	Log    zerolog.Logger
}

// Job supervises running daemons. It is no node itself, and holds no data.
type Job struct {
	Dir    string   // what the command gets as LEXFS_DIR
	Mounts []string // by node

	plan     Plan
	run      string // tells this job's daemons from any others with its id
	workDir  string
	srun     string         // the stand-in, if the job needs one
	launcher *site.Launcher // nil for daemons on this machine
	children []*child       // by node, or the launcher alone
	undo     []func()
	top      *backing.Dir
	attempt  *state.Attempt
	wire     *wire.Endpoint

	signalled, succeeded bool // what happened to the last command
}

// Start returns when every node has mounted. If it fails it leaves nothing running or mounted.
func Start(ctx context.Context, p Plan) (*Job, error) {
	survivePipes()
	j := &Job{plan: p, run: strings.ToLower(rand.Text()[:8])}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	err := j.settle()
	if err == nil {
		err = j.standInForSrun()
	}
	if err == nil {
		err = j.launch(fail)
	}
	if err == nil {
		err = j.connect(ctx)
	}
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		j.abort()
		if exit.Code(err) == exit.Data { // nothing has been written yet
			err = exit.Errorf(exit.Unable, "the job did not start: %w", err)
		}
		return nil, err
	}
	j.watchChildren()
	return j, nil
}

// settle fills in the plan, and refuses what can be seen to be wrong from here.
func (j *Job) settle() (err error) {
	p := &j.plan
	p.PeerTimeout, p.JoinTimeout = cmp.Or(p.PeerTimeout, DefaultPeerTimeout), cmp.Or(p.JoinTimeout, DefaultJoinTimeout)
	if p.Binary == "" {
		if p.Binary, err = os.Executable(); err != nil {
			return err
		}
	}
	if p.LocalNodes == 0 {
		if j.launcher, err = site.Detect(os.Getenv, p.Launcher, p.Nodes, p.CPUs); err != nil {
			return err
		}
	}
	allocation := "local"
	switch {
	case j.launcher != nil:
		p.Nodes, allocation = j.launcher.Nodes, cmp.Or(j.launcher.Job, allocation)
	case p.LocalNodes > 0 && p.Launcher != "":
		return exit.Errorf(exit.Usage, "--local-nodes starts its daemons itself: leave out that or --launcher")
	case p.Nodes > 1 && p.Nodes != p.LocalNodes:
		return exit.Errorf(exit.Usage, "--nodes %d needs a scheduler's allocation or --launcher; to simulate nodes here, give --local-nodes", p.Nodes)
	default:
		p.Nodes = max(p.LocalNodes, 1)
	}
	// The suffix lets two runs share an allocation.
	p.Job = cmp.Or(p.Job, allocation+"-"+j.run)

	if err := uncover("the backing directory", forNode(p.Backing, 0), p.Log); err != nil {
		return err
	}
	p.Backing, p.State = resolve(p.Backing), resolve(cmp.Or(p.State, p.Backing))
	if j.top, err = openDir("the state directory", forNode(p.State, 0), backing.Options{}, p.Log); err != nil {
		return err
	}
	j.undo = append(j.undo, func() { _ = j.top.Close() })
	j.workDir, _ = os.Getwd() // a command can start in a directory that has no name
	return j.settleMountpoint()
}

func (j *Job) settleMountpoint() (err error) {
	p := &j.plan
	if p.Mountpoint == "" && p.LocalNodes > 0 {
		if p.Mountpoint, err = os.MkdirTemp("", "lexfs-"); err != nil {
			return exit.Errorf(exit.Unable, "cannot make the mount points: %w; give --mountpoint", err)
		}
		temporary := p.Mountpoint
		j.undo = append(j.undo, func() { _ = os.Remove(temporary) }) // never RemoveAll: a mount may be left in it
	}
	p.Mountpoint = resolve(cmp.Or(p.Mountpoint, p.Backing))
	if p.LocalNodes > 0 && !strings.Contains(p.Mountpoint, nodeMark) {
		p.Mountpoint = filepath.Join(p.Mountpoint, nodeMark)
	}
	// Made here, the directories can be removed even if their daemons are killed.
	for node := 0; j.launcher == nil && node < p.Nodes && err == nil; node++ {
		var remove func()
		if err = clearStale(forNode(p.Mountpoint, node), p.Log); err == nil {
			remove, err = makeMountpoint(forNode(p.Mountpoint, node))
			j.undo = append(j.undo, remove)
		}
	}
	return err
}

// connect finds the job as a daemon would, and waits for its mounts.
func (j *Job) connect(ctx context.Context) error {
	p := &j.plan
	// Node 0's own clock starts later, and its message says more.
	ctx, cancel := context.WithTimeoutCause(ctx, 2*p.JoinTimeout+p.PeerTimeout, j.neverMounted())
	defer cancel()
	looking, cancel := context.WithTimeoutCause(ctx, p.JoinTimeout, j.neverMounted())
	defer cancel()
	o, err := awaitOffer(looking, j.top, p.Job, j.run)
	if err != nil {
		return err
	}
	j.attempt = o.Attempt
	j.undo = append(j.undo, func() { _ = o.Close() })
	j.wire, err = wire.Listen(wire.Config{
		Job: p.Job, Node: wire.Supervisor, Nodes: o.Nodes, Secret: o.Secret, Version: j.version(o), Encrypt: o.Terms[termEncrypt] == "true",
		PeerTimeout: p.PeerTimeout, Log: p.Log,
	})
	if err != nil {
		return err
	}
	j.wire.Leaving() // the daemons log deaths, and the verdict names them
	j.wire.SetPeer(0, o.Addr)
	stop := context.AfterFunc(ctx, func() { _ = j.wire.Close() })
	addrs, err := methodJoin.Call(j.wire, 0, "")
	for node, addr := range addrs {
		j.wire.SetPeer(node, addr)
		j.Mounts = append(j.Mounts, forNode(p.Mountpoint, node))
	}
	hosts, errs := askAll(j.wire, len(addrs), methodReady, none{})
	if !stop() {
		return context.Cause(ctx)
	}
	if err = cmp.Or(append([]error{err}, errs...)...); err != nil {
		return err
	}
	if j.Dir = j.Mounts[max(slices.Index(hosts, hostname()), 0)]; p.LocalNodes > 0 && filepath.Base(p.Mountpoint) == nodeMark {
		j.Dir = filepath.Dir(j.Dir)
	}
	return nil
}

// version is the daemons' own when the caller has chosen their program.
func (j *Job) version(o *offer) string {
	if self, _ := os.Executable(); self != j.plan.Binary {
		return o.Terms[termVersion]
	}
	return version.String()
}

func (j *Job) neverMounted() error {
	how := "its daemon"
	if j.launcher != nil {
		how = "the launcher (" + j.launcher.Name + ")"
	}
	return exit.Errorf(exit.Unable, "node 0 never came within %v: check that %s can start now and that all nodes see %s, or raise --join-timeout",
		j.plan.JoinTimeout, how, j.top.Path())
}

// Sync makes all of the job's data durable.
func (j *Job) Sync() error {
	v, err := methodSync.Call(j.wire, 0, none{})
	v.addError(0, err)
	return v.err()
}

// Status returns a snapshot of every live daemon.
func (j *Job) Status() []report.Node { return gatherStatus(j.wire, len(j.Mounts)) }

// Stop ends the job and returns the last snapshot of every daemon that lived to the end. The error is nil
// only if everything written is stored.
func (j *Job) Stop() ([]report.Node, error) {
	nodes := len(j.Mounts)
	alarmed, _ := askAll(j.wire, nodes, methodEnded, none{}) // deaths show in the verdict
	if j.succeeded && (j.signalled || slices.Contains(alarmed, true)) {
		askAll(j.wire, nodes, methodForgive, none{}) // failing leaves the files suspect
	}
	farewells, errs := askAll(j.wire, nodes, methodLeave, none{})
	var statuses []report.Node
	var v verdict
	for node, f := range farewells {
		if errs[node] == nil {
			statuses = append(statuses, f.Status)
			v.merge(f.Verdict)
		}
	}
	// A verdict from any node covers them all.
	if statuses == nil {
		for node := range nodes {
			v.Dead = append(v.Dead, node)
		}
		v.addRecords(j.attempt.Records())
		v.addError(0, fmt.Errorf("no daemon saw the end of the job: %w", errs[0]))
	}
	j.reap(v.Dead)
	j.clearUp()
	return statuses, v.err()
}

// clearUp removes what the daemons could not, once they have gone.
func (j *Job) clearUp() {
	if j.wire != nil {
		_ = j.wire.Close() // it reports nothing
	}
	for node := range max(j.plan.Nodes, len(j.Mounts)) * min(len(j.children), 1) {
		if err := clearStale(forNode(j.plan.Mountpoint, node), zerolog.Nop()); err != nil {
			j.plan.Log.Warn().Err(err).Send()
		}
	}
	if j.attempt != nil {
		j.attempt.Remove()
	}
	for _, undo := range slices.Backward(j.undo) {
		undo()
	}
}
