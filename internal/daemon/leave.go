package daemon

import (
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/state"
)

const (
	// replyGrace lets `lexfs unmount` read its answer before the daemon exits.
	replyGrace = 5 * time.Second

	// supervisorGrace is the same for `lexfs run`, which may be stopped, or may die unnoticed.
	supervisorGrace = time.Minute
)

// leave takes this node out of the job. It returns when all have left, with the same problems on each.
func (d *Daemon) leave() problems {
	c := &d.cfg
	d.notifier.Stopping()
	d.progress().Str("because", d.leaving.wait()).Msg("leaving")
	own := d.depart()

	// Under a supervisor the job ends with the command, whatever that has unmounted.
	supervised := c.Run != "" && d.ready.wait() == nil
	if supervised {
		d.departed.fire(barrierReply{Problems: own})
		d.released.wait()
	}
	p, _ := d.barrier.wait(barrierRequest{Round: roundStopped, Peek: true}) // the next call fails likewise
	d.departed.fire(barrierReply{p.Complete, own})
	_, err := d.barrier.wait(barrierRequest{Round: roundStopped})
	own.addError(c.Node, err)

	d.blocks.Finish()
	err = d.node.Finish()
	d.flushAlerts()
	final := d.knownProblems()
	final.merge(own)
	final.addError(c.Node, err)
	p, err = d.barrier.wait(barrierRequest{Round: roundStored, Problems: final})
	p.Problems.merge(final)
	p.Problems.addError(c.Node, err)
	d.stored.fire(p.Problems)

	d.wire.Leaving()
	d.closeJournal(p.Problems.bad())
	if _, err := d.barrier.wait(barrierRequest{Round: roundGone}); err != nil {
		d.attempt.Remove()
	}
	d.gone.fire(none{})
	if server := d.server.Load(); server != nil {
		server.AwaitControl(replyGrace)
	}
	if supervised {
		select {
		case <-d.heard.done():
		case <-time.After(supervisorGrace):
		}
	}
	return p.Problems
}

// depart removes the mount and stores what this node has written.
func (d *Daemon) depart() problems {
	c := &d.cfg
	if server := d.server.Load(); server != nil {
		if err := server.Detach(); err != nil {
			c.Log.Warn().Err(err).Str("mountpoint", c.Mountpoint).Msg("cannot remove the mount; try `fusermount3 -uz` on it")
		}
	}
	errs := []error{d.blocks.Wait(), d.node.Stop(), d.node.SyncOwn()}
	if open := d.node.Writers(); len(open) > 0 {
		c.Log.Warn().Strs("files", open[:min(len(open), 10)]).Int("count", len(open)).
			Msg("files are still open for writing; `lexfs check` calls those that were changed interrupted")
	}
	v := d.knownProblems()
	for _, err := range errs {
		v.addError(c.Node, err)
	}
	return v
}

// conclude is the coordinator's work at the end of a round.
func (d *Daemon) conclude(r round, v *problems) {
	switch r {
	case roundStopped:
		d.attempt.Withdraw()
	case roundStored:
		if len(v.Dead) > 0 {
			v.addRecords(d.attempt.Records())
		}
	case roundGone:
		d.attempt.Remove()
	}
}

func deadOnly(records []state.Record, dead []int) []state.Record {
	return slices.DeleteFunc(records, func(r state.Record) bool { return !slices.Contains(dead, r.Node) })
}

func (d *Daemon) closeJournal(failed bool) {
	if err := d.journal.Close(failed); err != nil {
		d.cfg.Log.Warn().Err(err).Str("state", d.attempt.Path()).Msg("cannot clear up the job's state; `lexfs clean` will")
	}
}
