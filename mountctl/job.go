// Package mountctl starts and ends a lexfs job from a Go program, as `lexfs run` does: [Start] mounts on
// every node, [Job.Command] prepares a command that uses the mount, and [Job.Stop] stores the data and
// unmounts. The daemons are processes of the lexfs command, which must be installed.
package mountctl

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/site"
)

// Plan describes a job to Start. Only Backing is required. The fields mean what the flags of `lexfs run` do.
type Plan struct {
	Backing    string // {node} in it stands for a node's index, as in Mountpoint and State
	Mountpoint string // by default Backing itself, or a temporary directory for LocalNodes
	State      string
	Job        string

	LocalNodes  int
	Launcher    string
	Nodes, CPUs int // for a launcher; 0 means all

	PeerTimeout, JoinTimeout time.Duration

	// With a Namespace of "auto" or "always", the mounts may be seen only by what Job.Command starts.
	Namespace string
	FailFast  bool // for Job.Run

	Binary string    // the lexfs command; by default the one on the PATH
	Flags  []string  // further flags of `lexfs mount`; later ones win
	Stderr io.Writer // for the daemons' logs; by default this program's
	Log    zerolog.Logger
}

// Job supervises running daemons. It is no node itself, and holds no data.
type Job struct {
	Dir    string   // what the command gets as LEXFS_DIR
	Mounts []string // by node

	plan       Plan
	run        string   // tells this job's daemons from any others with its id
	enter      []string // starts a command in the namespace that has this machine's mounts, if they are in one
	env        []string // for every command
	workDir    string
	srun       *command.SrunStandIn // nil if the job needs none
	launcher   *site.Launcher       // nil for daemons on this machine
	allocation site.Allocation      // the nodes that need a daemon, unless the plan says how many do
	children   []*child             // by node, or the launcher alone
	undo       []func()
	top        *backing.Dir
	daemons    *daemon.Supervisor
	stopOnce   func() ([]report.Node, error)

	signalled, succeeded bool // what happened to the last command
}

// Start returns when every node has mounted. If it fails it leaves nothing running or mounted.
func Start(ctx context.Context, p Plan) (*Job, error) {
	command.SurvivePipes()
	j := &Job{plan: p, run: strings.ToLower(rand.Text()[:8])}
	j.stopOnce = sync.OnceValues(j.stop)
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	err := j.completePlan()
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
		if j.Mounts != nil { // a launcher may not pass on the end of input, by which abort ends the daemons
			_, _ = j.Stop() // nothing has been written
		} else {
			j.abort()
		}
		if exit.Code(err) == exit.Data { // nothing has been written yet
			err = exit.Errorf(exit.Unable, "the job did not start: %w", err)
		}
		return nil, err
	}
	j.watchChildren()
	return j, nil
}

// completePlan fills in the plan, and refuses what can be seen to be wrong from here.
func (j *Job) completePlan() (err error) {
	p := &j.plan
	p.PeerTimeout, p.JoinTimeout = cmp.Or(p.PeerTimeout, daemon.DefaultPeerTimeout), cmp.Or(p.JoinTimeout, daemon.DefaultJoinTimeout)
	if p.Binary, err = exec.LookPath(cmp.Or(p.Binary, "lexfs")); err != nil {
		return exit.Errorf(exit.Unable, "cannot find the lexfs command: %w", err)
	}
	p.Binary = mounts.Absolute(p.Binary)
	if p.LocalNodes == 0 {
		if j.launcher, err = site.Detect(os.Getenv, p.Launcher, p.Nodes, p.CPUs); err != nil {
			return err
		}
	}
	if p.Nodes == 0 && p.LocalNodes == 0 {
		j.allocation = site.FindAllocation(os.Getenv)
	}
	id := "local"
	switch {
	case j.launcher != nil:
		p.Nodes, id = j.launcher.Nodes, cmp.Or(j.launcher.Job, id)
	case p.LocalNodes > 0 && p.Launcher != "":
		return exit.Errorf(exit.Usage, "--local-nodes starts its daemons itself: leave out that or --launcher")
	case p.Nodes > 1 && p.Nodes != p.LocalNodes:
		return exit.Errorf(exit.Usage, "--nodes %d needs a scheduler's allocation or --launcher; to simulate nodes here, give --local-nodes", p.Nodes)
	default:
		p.Nodes = max(p.LocalNodes, 1)
	}
	// The suffix lets two runs share an allocation.
	p.Job = cmp.Or(p.Job, id+"-"+j.run)

	if err := mounts.Uncover("the backing directory", mounts.ForNode(p.Backing, 0), p.Log); err != nil {
		return err
	}
	p.Backing, p.State = mounts.Resolve(p.Backing), mounts.Resolve(cmp.Or(p.State, p.Backing))
	if j.top, err = mounts.OpenDir("the state directory", mounts.ForNode(p.State, 0), backing.Options{}, p.Log); err != nil {
		return err
	}
	j.undo = append(j.undo, func() { _ = j.top.Close() })
	j.workDir, _ = os.Getwd() // a command can start in a directory that has no name
	return j.chooseMountpoint()
}

func (j *Job) chooseMountpoint() (err error) {
	p := &j.plan
	if p.Mountpoint == "" && p.LocalNodes > 0 {
		if p.Mountpoint, err = os.MkdirTemp("", "lexfs-"); err != nil {
			return exit.Errorf(exit.Unable, "cannot make the mount points: %w; give --mountpoint", err)
		}
		temporary := p.Mountpoint
		j.undo = append(j.undo, func() { _ = os.Remove(temporary) }) // never RemoveAll: a mount may be left in it
	}
	p.Mountpoint = mounts.Resolve(cmp.Or(p.Mountpoint, p.Backing))
	if p.LocalNodes > 0 && !strings.Contains(p.Mountpoint, mounts.NodeMark) {
		p.Mountpoint = filepath.Join(p.Mountpoint, mounts.NodeMark)
	}
	// Made here, the directories can be removed even if their daemons are killed.
	for node := 0; j.launcher == nil && node < p.Nodes && err == nil; node++ {
		var remove func()
		if err = mounts.ClearStale(mounts.ForNode(p.Mountpoint, node), p.Log); err == nil {
			remove, err = mounts.MakeMountpoint(mounts.ForNode(p.Mountpoint, node))
			j.undo = append(j.undo, remove)
		}
	}
	return err
}

// connect finds the job as a daemon would, and waits for its mounts.
func (j *Job) connect(ctx context.Context) error {
	p := &j.plan
	// Once node 0 is up, its own time-out should come first, because its message names the missing nodes.
	ctx, cancel := context.WithTimeoutCause(ctx, 2*p.JoinTimeout+p.PeerTimeout, j.neverMounted())
	defer cancel()
	looking, cancel := context.WithTimeoutCause(ctx, p.JoinTimeout, j.neverMounted())
	defer cancel()
	var err error
	if j.daemons, err = daemon.FindJob(looking, j.top, p.Job, j.run); err != nil {
		return err
	}
	self, _ := os.Executable()
	places, err := j.daemons.Connect(ctx, p.PeerTimeout, self == p.Binary, p.Log)
	if err != nil {
		return err
	}
	var hosts, names []string
	loopback := true
	for node, place := range places {
		j.Mounts = append(j.Mounts, mounts.ForNode(p.Mountpoint, node))
		hosts, names = append(hosts, place.Host), append(names, place.Name)
		addr, _ := netip.ParseAddrPort(place.Addr)
		loopback = loopback && addr.Addr().IsLoopback()
	}
	if err := j.allocation.Check(names, loopback); err != nil {
		return err
	}
	if j.Dir = j.Mounts[max(slices.Index(hosts, site.Hostname()), 0)]; p.LocalNodes > 0 && filepath.Base(p.Mountpoint) == mounts.NodeMark {
		j.Dir = filepath.Dir(j.Dir)
	}
	return j.prepareCommands(places)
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
func (j *Job) Sync() error { return j.daemons.Sync() }

// Status returns a snapshot of every live daemon. Its fields are those of `lexfs status --json`.
func (j *Job) Status() []report.Node { return j.daemons.Status() }

// Stop stores the job's data, unmounts, and returns the last snapshot of every daemon that lived to the end.
// The error is nil only if everything written is stored. Later calls return the same.
func (j *Job) Stop() ([]report.Node, error) { return j.stopOnce() }

func (j *Job) stop() ([]report.Node, error) {
	nodes, dead, err := j.daemons.Stop(j.succeeded, j.signalled)
	j.reap(dead)
	j.clearUp()
	return nodes, err
}

// clearUp removes what the daemons could not, once they have gone.
func (j *Job) clearUp() {
	if j.daemons != nil {
		j.daemons.Close()
	}
	for node := 0; len(j.children) > 0 && node < max(j.plan.Nodes, len(j.Mounts)); node++ {
		if err := mounts.ClearStale(mounts.ForNode(j.plan.Mountpoint, node), zerolog.Nop()); err != nil {
			j.plan.Log.Warn().Err(err).Send()
		}
	}
	for _, undo := range slices.Backward(j.undo) {
		undo()
	}
}
