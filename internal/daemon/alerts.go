package daemon

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/wire"
)

// stageGrace is how long --fail-fast lets a checkpoint lie unfinished once every rank has closed its block.
// Some codes write in stages, and close between them.
const stageGrace = 5 * time.Second

// alerts tell the user of `lexfs run` of each problem while the command still runs. Every node sends what it logs
// to node 0, which prints what is new to the job, and which wakes a supervisor that waits for a failure.
type alerts struct {
	outbox        chan func() // keeps the order of the log
	sent, printed report.Problems
	ownFailure    sync.Once
	failed        event[none] // on node 0
}

func (d *Daemon) startAlerts() {
	c, a := &d.cfg, &d.alerts
	a.outbox = make(chan func(), report.MaxProblems+2) // with a failure and a flush, so that nobody waits for room
	if c.Run != "" && c.BatchLog != nil {
		c.Log = report.WatchLog(c.Log, c.BatchLog, d.onProblem)
	}
	go func() { // until the process ends
		<-d.ready.done()
		for send := range a.outbox {
			send()
		}
	}()
}

func (d *Daemon) onProblem(p report.Problem) {
	// Once the job is ending, its last message lists the errors.
	if p.Level == "error" && d.released.happened() || !d.alerts.sent.Add(p) {
		return
	}
	d.alerts.outbox <- func() {
		if _, err := methodProblem.Call(d.wire, 0, p); err != nil {
			d.print(p)
		}
	}
}

func (d *Daemon) print(p report.Problem) {
	if d.cfg.BatchLog != nil && d.alerts.printed.Add(p) {
		fmt.Fprintln(d.cfg.BatchLog, p)
	}
}

func (d *Daemon) onFailure(counters.Failure) {
	if a := &d.alerts; d.cfg.FailFast {
		a.ownFailure.Do(func() {
			a.outbox <- func() { _, _ = methodFailed.Call(d.wire, 0, none{}) } // the supervisor notices the death of node 0
		})
	}
}

// flushAlerts returns when node 0 has printed all that this node has logged.
func (d *Daemon) flushAlerts() {
	sent := make(chan none)
	d.alerts.outbox <- func() { close(sent) }
	<-sent
}

func (d *Daemon) serveAlerts() {
	a := &d.alerts
	methodProblem.Serve(d.wire, func(_ int, p report.Problem) (none, error) { d.print(p); return none{}, nil })
	methodFailed.Serve(d.wire, func(int, none) (none, error) { a.failed.fire(none{}); return none{}, nil })
	d.wire.OnDead(func(node int) {
		if node != wire.Supervisor {
			d.onFailure(counters.Failure{})
		}
	})
	methodAwaitFailure.Serve(d.wire, func(int, none) (bool, error) {
		select {
		case <-a.failed.done():
			return true, nil
		case <-d.released.done():
			return false, nil
		}
	})
}

// failMisfits fails the job if all ranks leave a checkpoint unfinished, as they do when the rule's blocks are
// larger than theirs. Without --fail-fast that is only a warning until the next dump.
func (d *Daemon) failMisfits() {
	var since map[home.Progress]time.Time
	for {
		select {
		case <-d.released.done():
			return
		case <-time.After(stageGrace / 5):
		}
		now := map[home.Progress]time.Time{}
		for _, p := range d.blocks.Unfinished() {
			if now[p] = cmp.Or(since[p], time.Now()); p.Closed && time.Since(now[p]) >= stageGrace {
				d.node.Report(p.File, fmt.Errorf("the rule does not fit what the ranks wrote: %s", p.Waiting))
				return
			}
		}
		since = now
	}
}
