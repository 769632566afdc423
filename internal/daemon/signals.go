package daemon

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/lexfs/lexfs/internal/command"
)

// signalState is what a daemon remembers of the signals that it got.
type signalState struct {
	mu        sync.Mutex
	signalled bool
	ended     bool // the command has ended, so a signal no longer interrupts it
	syncing   bool
	again     bool
}

// watchSignals returns a context that ends when the daemon should give up joining.
func (d *Daemon) watchSignals() (joining context.Context, stop func()) {
	command.SurvivePipes()
	joining, giveUp := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, slices.Concat(command.StopSignals, command.WarningSignals, []os.Signal{syscall.SIGINT})...)
	go func() {
		for sig := range signals {
			stops := !slices.Contains(command.WarningSignals, sig)
			if stops {
				giveUp(errors.New("stopped by " + command.SignalName(sig)))
			}
			switch {
			case stops && d.cfg.Run == "":
				if d.leaving.happened() {
					d.cfg.Log.Warn().Msg("already leaving; this daemon ends when its data is stored and its peers have left")
				}
				d.leaving.fire(command.SignalName(sig))
			case d.assembled.happened():
				d.progress().Str("signal", command.SignalName(sig)).Msg("syncing, and serving on")
				d.syncOnSignal()
			}
		}
	}()
	if d.cfg.Run != "" {
		go d.watchSupervisor(os.Stdin, giveUp)
	}
	return joining, func() {
		signal.Ignore(command.StopSignals...) // the exit status is settled, and a late signal must not replace it
		signal.Stop(signals)
		close(signals)
	}
}

// syncOnSignal prepares for a SIGKILL that may follow, and returns before the sync has ended.
func (d *Daemon) syncOnSignal() {
	a := &d.signals
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		return
	}
	if a.signalled = true; d.cfg.Run != "" {
		if err := d.node.MarkInterrupted(); err != nil {
			d.cfg.Log.Error().Err(err).Msg("cannot record which files were open at the signal")
		}
	}
	if a.again = true; !a.syncing {
		a.syncing = true
		go d.syncWhileAsked()
	}
}

func (d *Daemon) syncWhileAsked() {
	for a := &d.signals; ; {
		a.mu.Lock()
		asked := a.again && !a.ended
		a.syncing, a.again = asked, false
		a.mu.Unlock()
		if !asked {
			return
		}
		if err := d.node.SyncOwn(); err != nil && !d.leaving.happened() {
			d.cfg.Log.Error().Err(err).Msg("cannot sync after the signal")
		}
	}
}

// end reports whether a signal came while the command ran.
func (a *signalState) end() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ended = true
	return a.signalled
}

// watchSupervisor ends the job if its supervisor dies. The supervisor writes a line to a pipe that it then
// keeps open. Launchers differ in which nodes get that input, so an end without the line means nothing,
// and node 0 tells the rest. Unlike heartbeats, a pipe survives Ctrl-Z.
func (d *Daemon) watchSupervisor(input io.Reader, giveUp context.CancelCauseFunc) {
	if n, _ := io.Copy(io.Discard, input); n == 0 {
		return
	}
	const why = "lexfs run has ended"
	giveUp(errors.New(why))
	if d.ready.wait() != nil {
		return
	}
	d.leaving.fire(why)
	if orphan := !d.released.happened(); orphan && d.cfg.Node == 0 {
		d.cfg.Log.Warn().Msg("lexfs run has ended before its daemons; storing the job's data")
		askAll(d.wire, d.cfg.Nodes, methodLeave, none{})
	}
	d.released.fire(none{})
	d.heard.fire(none{})
}
