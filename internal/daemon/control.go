package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/checkpoint/check"
	"github.com/lexfs/lexfs/internal/control"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/namespace"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/wire"
)

// A request comes from a command, through the mount. So only those who can use the mount can make one.
type request struct {
	Op       string `json:"op"`
	Question []byte `json:"question,omitempty"`
}

type response struct {
	Error  string        `json:"error,omitempty"`
	Code   int           `json:"code,omitempty"`
	Nodes  []report.Node `json:"nodes,omitempty"`
	Answer []byte        `json:"answer,omitempty"`
}

// leaveReply is a daemon's last message to the supervisor.
type leaveReply struct {
	Status   report.Node
	Problems problems
}

const byUnmount = "lexfs unmount"

// control answers a command. One that is interrupted stops waiting, and the work goes on.
func (d *Daemon) control(_ context.Context, text []byte) []byte {
	var req request
	var res response
	err := json.Unmarshal(text, &req)
	switch {
	case err != nil:
	case req.Op == "status":
		res.Nodes = gatherStatus(d.wire, d.cfg.Nodes)
	case req.Op == "check":
		top := d.top
		if top.Path() == d.files.Path() {
			top = nil
		}
		res.Answer, err = check.Answer(d.files, top, req.Question)
	case req.Op == "sync":
		v := d.sync()
		err = v.err()
	case req.Op == "unmount":
		v := d.unmount()
		err = v.err()
	default:
		err = exit.Errorf(exit.Usage, "the daemon does not know the request %q: use the lexfs that started it", req.Op)
	}
	if err != nil {
		res.Error, res.Code = printable.Error(err), exit.Code(err)
	}
	text, _ = json.Marshal(res) // plain data cannot fail
	return text
}

// unmount returns when this node's data is stored. On the last node to leave it also waits for the end of the
// whole job, which then depends on no further command.
func (d *Daemon) unmount() problems {
	d.leaving.fire(byUnmount)
	if p := d.departed.wait(); !p.Complete {
		return p.Problems
	}
	d.gone.wait()
	return d.stored.wait()
}

// checkMountLasted fails if the mount went while the command ran, unless the command asked for that. The kernel
// tells a daemon nothing of a mount that is removed while it has files open.
func (d *Daemon) checkMountLasted() error {
	const after = " before the command ended; what was written after that did not go through lexfs"
	_, mounted := mounts.Containing(d.cfg.Mountpoint)
	switch left := d.leaving.happened(); {
	case left && d.leaving.wait() == byUnmount:
	case d.released.happened():
		return errors.New("the launcher closed a daemon's input, so all unmounted" + after)
	case left || !mounted && d.namespace == nil:
		return errors.New("something removed its mount" + after)
	}
	return nil
}

// release ends this node's part in a supervised job.
func (d *Daemon) release() {
	d.leaving.fire("the job has ended")
	d.released.fire(none{})
}

// serveJob registers what peers and the supervisor may ask.
func (d *Daemon) serveJob() {
	e := d.wire
	methodStatus.Serve(e, func(int, none) (report.Node, error) {
		n := d.Status()
		n.Unfinished = d.blocks.Unfinished() // left out of Status, for which the watchdog must never wait
		return n, nil
	})
	methodFailures.Serve(e, func(int, none) (problems, error) { return d.knownProblems(), nil })
	methodReady.Serve(e, func(int, none) (Placement, error) {
		err := d.ready.wait()
		d.reported.Store(err != nil)
		return Placement{Host: site.Hostname(), Name: site.NodeName(), Addr: e.Addr(), NoHelper: d.noHelper}, err
	})
	d.serveAlerts()
	methodSync.Serve(e, func(int, none) (problems, error) { return d.sync(), nil })
	methodSignal.Serve(e, func(int, none) (none, error) { d.syncOnSignal(); return none{}, nil })
	methodEnded.Serve(e, func(int, none) (bool, error) { return d.signals.end(), d.checkMountLasted() })
	methodRemind.Serve(e, func(_ int, r round) (none, error) {
		// A supervised job ends on all nodes at once. The supervisor may have lost this one, or died before it told it.
		if r == roundStopped && d.cfg.Run != "" {
			d.release()
		}
		return none{}, nil
	})
	methodForgive.Serve(e, func(int, none) (none, error) { return none{}, d.journal.Forgive() })
	methodLeave.Serve(e, func(from int, _ none) (leaveReply, error) {
		d.reported.Store(from == wire.Supervisor || d.cfg.Node != 0)
		d.release()
		if from != wire.Supervisor {
			d.heard.fire(none{})
		}
		v := d.stored.wait()
		return leaveReply{d.Status(), v}, nil
	})
	methodExit.Serve(e, func(int, none) (none, error) { d.heard.fire(none{}); return none{}, nil })
}

// gatherStatus leaves out the nodes that are dead.
func gatherStatus(e *wire.Endpoint, nodes int) []report.Node {
	all, errs := askAll(e, nodes, methodStatus, none{})
	alive := all[:0]
	for node, status := range all {
		if errs[node] == nil {
			alive = append(alive, status)
		}
	}
	return alive
}

// Status returns a snapshot of every live daemon of the job that is mounted at dir.
func Status(dir string) ([]report.Node, error) {
	mountpoint, err := findJob(dir)
	if err != nil {
		return nil, err
	}
	res, err := ask(mountpoint, request{Op: "status"})
	return res.Nodes, err
}

// Check puts a question of `lexfs check` to a daemon, which can see the state that its mount hides.
func Check(mountpoint string, question []byte) ([]byte, error) {
	res, err := ask(mountpoint, request{Op: "check", Question: question})
	return res.Answer, err
}

// Sync makes all the data of the job that is mounted at dir durable.
func Sync(dir string) error {
	mountpoint, err := findJob(dir)
	if err == nil {
		_, err = ask(mountpoint, request{Op: "sync"})
	}
	return err
}

// Unmount takes a node out of its job. It removes a dead daemon's mount too, and reports the death.
func Unmount(dir string) error {
	mountpoint, ok := mounts.Containing(mounts.Resolve(dir))
	switch {
	case !ok:
		return notMounted(dir)
	case mountpoint != mounts.Resolve(dir):
		return exit.Errorf(exit.Usage, "%s is not the mount point, which is %s", dir, mountpoint)
	}
	_, err := ask(mountpoint, request{Op: "unmount"})
	return errors.Join(err, mounts.ClearStale(mountpoint, zerolog.Nop()))
}

// findJob takes any directory in a mount, and the one that holds the mounts of simulated nodes. From outside
// a job's user namespace it takes the mount point.
func findJob(dir string) (string, error) {
	for _, name := range []string{dir, filepath.Join(dir, "0")} {
		if mountpoint, ok := mounts.Containing(mounts.Resolve(name)); ok {
			return mountpoint, nil
		}
	}
	if mountpoint, ok := namespace.Find(mounts.Resolve(dir)); ok {
		return mountpoint, nil
	}
	return "", notMounted(dir)
}

func notMounted(dir string) error {
	return exit.Errorf(exit.Usage, "%s is not a lexfs mount on %s: give the MOUNTPOINT of `lexfs mount`, or $LEXFS_DIR under `lexfs run`", dir, site.Hostname())
}

func ask(mountpoint string, req request) (res response, err error) {
	text, _ := json.Marshal(req) // plain data cannot fail
	text, err = control.Call(mountpoint, text)
	switch {
	case err != nil && mounts.Stale(mountpoint):
		return res, exit.Errorf(exit.Data, "the daemon of %s has died, and what it had not stored is lost; `lexfs check` on the backing directory names the files", mountpoint)
	case err != nil:
		return res, fmt.Errorf("no answer from the daemon of %s: %w", mountpoint, err)
	}
	if err := json.Unmarshal(text, &res); err != nil {
		return res, fmt.Errorf("the answer from the daemon of %s makes no sense: %w", mountpoint, err)
	}
	if res.Error != "" {
		return res, exit.Relayed(res.Code, res.Error)
	}
	return res, nil
}
