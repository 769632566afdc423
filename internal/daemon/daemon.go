package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs"
	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/locks"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/namespace"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/state"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle"
)

// maxWarnings is in bytes, and keeps a snapshot within one message. The log has the rest.
const maxWarnings = 64 << 10

// Daemon is one node of a job. It owns its process: signals, directory and the collector's settings.
type Daemon struct {
	cfg     Config
	started time.Time

	files, top *backing.Dir // the backing, and where the state is
	attempt    *state.Attempt
	previous   *previous.Files
	journal    *state.Journal
	hello      hello
	wire       *wire.Endpoint
	addresses  *addressBook
	barrier    *barrier
	node       *shuffle.Node
	locks      *locks.Table
	processes  *process.Table
	blocks     *checkpoint.Mount
	server     atomic.Pointer[fusefs.Server]
	namespace  *namespace.Namespace // nil unless the mount is made there
	noHelper   string               // why it is
	objection  error                // why the job must not start
	alerts     alerts
	notifier   *site.Notifier

	assembled event[none]
	ready     event[error]        // the whole job has mounted, or cannot
	leaving   event[string]       // this node is to leave, and why
	released  event[none]         // the supervisor no longer needs it
	departed  event[barrierReply] // its mount is gone and its own data is stored
	stored    event[problems]     // the whole job's data is stored
	heard     event[none]         // the supervisor has this node's last figures, or will never ask for them
	gone      event[none]         // its state is cleared up

	signals  signalState
	reported atomic.Bool // the supervisor has been told of any problems
}

// New prepares a daemon and starts nothing.
func New(c Config) (*Daemon, error) {
	if err := c.Check(); err != nil {
		return nil, err
	}
	c.State = mounts.ForNode(cmp.Or(c.State, c.Backing), c.Node)
	c.Backing, c.Mountpoint = mounts.ForNode(c.Backing, c.Node), mounts.Resolve(mounts.ForNode(c.Mountpoint, c.Node))
	c.Log = c.Log.With().Int("node", c.Node).Logger()
	d := &Daemon{cfg: c, started: time.Now(), addresses: newAddressBook(c.Nodes)}
	d.startAlerts()
	return d, nil
}

// Run joins the job, serves the mount until told to leave, and then its peers until they have left. It
// returns nil only if everything that the job wrote is stored.
func (d *Daemon) Run() error {
	c := &d.cfg
	joining, stopWatching := d.watchSignals()
	defer stopWatching()
	d.notifier = site.Notify(c.Log, func() bool { d.Status(); return true })
	defer d.notifier.Close()
	if c.Run != "" {
		if err := mounts.ClearStale(c.Mountpoint, c.Log); err != nil {
			return err
		}
		remove, err := mounts.MakeMountpoint(c.Mountpoint)
		defer remove()
		if err != nil {
			return err
		}
	}
	defer d.close()
	if err := d.prepare(); err != nil {
		return err
	}
	if err := d.join(joining); err != nil {
		d.withdraw()
		return err
	}
	err := d.mount()
	d.ready.fire(err)
	if err != nil {
		d.leaving.fire("the job could not mount")
		d.leave()
		return err
	}
	d.notifier.Ready()
	if c.FailFast {
		go d.failMisfits()
	}
	d.progress().Str("mountpoint", c.Mountpoint).Str("backing", d.files.Path()).Msg("mounted")
	select {
	case <-d.leaving.done():
	case <-d.server.Load().Done():
		d.leaving.fire("the mount was removed")
	}
	v := d.leave()
	return v.err()
}

// Reported tells that `lexfs run` has the error of Run, and will show it once for the whole job.
func (d *Daemon) Reported() bool { return d.reported.Load() }

// progress logs at debug level under `lexfs run`, whose user does not want a line from every node.
func (d *Daemon) progress() *zerolog.Event {
	if d.cfg.Run != "" {
		return d.cfg.Log.Debug()
	}
	return d.cfg.Log.Info()
}

func (d *Daemon) prepare() (err error) {
	c := &d.cfg
	if c.Spill, err = c.spillDir(); err != nil {
		return err
	}
	if d.files, err = mounts.OpenDir("the backing directory", c.Backing, backing.Options{Striping: c.striping()}, c.Log); err != nil {
		return err
	}
	if d.top, err = mounts.OpenDir("the state directory", c.State, backing.Options{}, c.Log); err != nil {
		return err
	}
	if err := mounts.Uncover("the mount point", c.Mountpoint, c.Log); err != nil {
		return err
	}
	if err := mounts.CheckFUSE(); err != nil {
		return err
	}
	d.objection = d.chooseHowToMount()
	d.tuneProcess()
	return nil
}

// chooseHowToMount finds out, before anything is mounted, whether fusermount3 or a namespace can do it.
func (d *Daemon) chooseHowToMount() (err error) {
	c := &d.cfg
	why := errors.New("--namespace is always")
	if c.Namespace != "always" {
		if why = mounts.TryHelper(c.Mountpoint); why == nil {
			return nil
		}
	}
	cannot := fmt.Sprintf("cannot mount over %s on %s: %v", c.Mountpoint, site.Hostname(), why)
	switch {
	case c.Run == "":
		return fmt.Errorf("%s; choose a MOUNTPOINT on a local disk, or use `lexfs run`, which can mount in a user namespace", cannot)
	case c.Namespace != "auto" && c.Namespace != "always":
		return fmt.Errorf("%s; %s", cannot, mounts.Alternative())
	}
	if d.namespace, err = namespace.Open(c.Run); err != nil {
		return fmt.Errorf("%s; nor in a user namespace: %w; %s", cannot, err, mounts.Alternative())
	}
	d.noHelper = why.Error()
	return nil
}

// assemble registers every handler. No peer knows this node's address yet.
func (d *Daemon) assemble() (err error) {
	c := &d.cfg
	if d.journal, err = d.attempt.OpenJournal(d.files, c.Node); err != nil {
		return stateError(err)
	}
	d.journal.Inherit(d.hello.Damage)
	background := c.Drain == "background"
	d.node, err = shuffle.New(shuffle.Config{
		Node: c.Node, Nodes: c.Nodes, Wire: d.wire, Backing: d.files, Journal: d.journal, Memory: c.Memory, Extent: c.Extent,
		Background: background, Spill: c.Spill, Log: c.Log, OnFailure: d.onFailure,
	})
	if err != nil {
		return exit.Errorf(exit.Unable, "node %d cannot start: %w", c.Node, err)
	}
	d.node.Prepare(mostPrepared(d.wire.FirstAddr(), c.Nodes))
	d.locks, d.processes = locks.New(d.wire), process.NewTable(mounts.Resolve(c.Mountpoint))
	d.previous = previous.New(previous.Config{Rules: c.Rules, Node: d.node, Wire: d.wire, Backing: d.files, Job: c.Job, Log: c.Log})
	d.blocks = checkpoint.NewMount(checkpoint.MountConfig{
		Rules: c.Rules, Node: d.node, Wire: d.wire, Backing: d.files, Job: c.Job, Processes: d.processes,
		RowsPlacement: c.Placement == "rows", Background: background, Log: c.Log,
	})
	d.barrier = newBarrier(d.wire, c.Nodes, c.PeerTimeout, d.conclude)
	d.serveJob()
	d.assembled.fire(none{})
	return nil
}

// mount succeeds on all nodes or on none.
func (d *Daemon) mount() error {
	c := &d.cfg
	server, err := fusefs.Mount(fusefs.Config{
		Mountpoint: c.Mountpoint, Node: d.node, Locks: d.locks, Backing: d.files, Rules: c.Rules, Blocks: d.blocks,
		Previous: d.previous, Processes: d.processes, Memory: c.Memory, AllowRoot: c.AllowRoot, Namespace: d.namespace, Control: d.control, Log: c.Log,
	})
	var own problems
	if own.addError(c.Node, err); err == nil {
		d.server.Store(server)
	}
	p, err := d.barrier.wait(barrierRequest{Round: roundMounted, Problems: own})
	own.merge(p.Problems)
	own.addError(c.Node, err)
	// Applications may be at work by now, so a death counts as any later one would.
	if len(own.Failures) > 0 {
		return exit.Errorf(exit.Unable, "job %s could not mount:%s\n`lexfs doctor` says what these nodes lack.", c.Job, &own)
	}
	return nil
}

// withdraw clears up after a job that did not start. The last node to do so removes the directory.
func (d *Daemon) withdraw() {
	if d.wire != nil {
		d.wire.Leaving()
	}
	if d.journal != nil {
		d.closeJournal(false)
	}
	if d.attempt != nil {
		if d.cfg.Node == 0 {
			d.attempt.Withdraw()
		}
		d.attempt.Remove()
	}
}

func (d *Daemon) close() {
	if d.namespace != nil {
		d.namespace.Close()
	}
	if d.wire != nil {
		_ = d.wire.Close() // it reports nothing
	}
}

// Status is a snapshot of this daemon. It may be called at any time.
func (d *Daemon) Status() report.Node {
	c := &d.cfg
	n := report.Node{
		Job: c.Job, Host: site.Hostname(), Node: c.Node, Nodes: c.Nodes, Uptime: time.Since(d.started), Goroutines: runtime.NumGoroutine(),
	}
	var usage unix.Rusage
	if unix.Getrusage(unix.RUSAGE_SELF, &usage) == nil {
		n.CPU = time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	// The peak that getrusage gives may be that of the program that started this one.
	text, _ := os.ReadFile("/proc/self/status")
	_, peak, _ := strings.Cut(string(text), "VmHWM:")
	if _, err := fmt.Sscan(peak, &n.PeakRSS); err == nil {
		n.PeakRSS <<= 10
	}
	descriptors, _ := os.ReadDir("/proc/self/fd")
	n.Descriptors = len(descriptors)
	if !d.assembled.happened() {
		return n
	}
	known := d.knownProblems()
	n.Addr, n.Wire, n.Shuffle = d.wire.FirstAddr(), d.wire.Stats(), d.node.Stats()
	n.Dead, n.Failures = known.Dead, known.Failures
	if server := d.server.Load(); server != nil {
		n.Views, n.DoorBytes, n.Attempts = server.Views(), server.DoorBytes(), server.Attempts()
	}
	if d.stored.happened() {
		room := maxWarnings
		n.Warnings = slices.DeleteFunc(slices.Concat(d.blocks.Warnings(), d.previous.Warnings()), func(w string) bool { room -= len(w); return room < 0 })
	}
	return n
}

// knownProblems is what this node knows to have gone wrong.
func (d *Daemon) knownProblems() (v problems) {
	for node := range d.cfg.Nodes {
		if d.wire.Dead(node) {
			v.Dead = append(v.Dead, node)
		}
	}
	v.add(d.node.Failures()...)
	return v
}

// sync makes the whole job's data durable.
func (d *Daemon) sync() (v problems) {
	waitErr, syncErr := d.blocks.Sync(), d.node.SyncAll()
	known, errs := askAll(d.wire, d.cfg.Nodes, methodFailures, none{})
	for node, theirs := range known {
		if v.merge(theirs); errs[node] != nil {
			v.merge(problems{Dead: []int{node}})
		}
	}
	if len(v.Dead) > 0 {
		v.addRecords(deadOnly(d.attempt.Records(), v.Dead))
	}
	v.addError(d.cfg.Node, waitErr)
	v.addError(d.cfg.Node, syncErr)
	return v
}
