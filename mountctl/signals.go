package mountctl

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// StopSignals ask a program to end. Those that were ignored at the start, as under nohup, are left out.
var StopSignals = slices.DeleteFunc([]os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP}, signal.Ignored)

// warningSignals are what schedulers send ahead of a time limit.
var warningSignals = []os.Signal{syscall.SIGUSR1, syscall.SIGUSR2}

func signalName(sig os.Signal) string { return unix.SignalName(sig.(syscall.Signal)) }

// survivePipes keeps a closed log, as after `| head`, from killing a process that holds data.
func survivePipes() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }

// alarm is a supervised daemon's memory of signals.
type alarm struct {
	mu      sync.Mutex
	raised  bool
	ended   bool // the command has ended, so a signal no longer interrupts it
	syncing bool
	again   bool
}

// watchSignals returns a context that ends when the daemon should give up joining.
func (d *Daemon) watchSignals() (joining context.Context, stop func()) {
	survivePipes()
	joining, giveUp := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, slices.Concat(StopSignals, warningSignals, []os.Signal{syscall.SIGINT})...)
	go func() {
		for sig := range signals {
			stops := !slices.Contains(warningSignals, sig)
			if stops {
				giveUp(errors.New("stopped by " + signalName(sig)))
			}
			switch {
			case stops && d.cfg.Run == "":
				if d.told.happened() {
					d.cfg.Log.Warn().Msg("already leaving; this daemon ends when its data is stored and its peers have left")
				}
				d.told.fire(signalName(sig))
			case d.assembled.happened():
				d.chatter().Str("signal", signalName(sig)).Msg("syncing, and serving on")
				d.raiseAlarm()
			}
		}
	}()
	if d.cfg.Run != "" {
		go d.holdLifeline(os.Stdin, giveUp)
	}
	return joining, func() {
		signal.Ignore(StopSignals...) // the exit status is settled, and a late signal must not replace it
		signal.Stop(signals)
		close(signals)
	}
}

// raiseAlarm prepares for a SIGKILL that may follow, and returns before the sync has ended.
func (d *Daemon) raiseAlarm() {
	a := &d.alarm
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ended {
		return
	}
	if a.raised = true; d.cfg.Run != "" {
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
	for a := &d.alarm; ; {
		a.mu.Lock()
		asked := a.again && !a.ended
		a.syncing, a.again = asked, false
		a.mu.Unlock()
		if !asked {
			return
		}
		if err := d.node.SyncOwn(); err != nil && !d.told.happened() {
			d.cfg.Log.Error().Err(err).Msg("cannot sync after the signal")
		}
	}
}

// end reports whether a signal came while the command ran.
func (a *alarm) end() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.ended = true
	return a.raised
}

// holdLifeline ends the job if its supervisor dies. The supervisor writes a line to a pipe that it then
// keeps open. Launchers differ in which nodes get that input, so an end without the line means nothing,
// and node 0 tells the rest. Unlike heartbeats, a pipe survives Ctrl-Z.
func (d *Daemon) holdLifeline(lifeline io.Reader, giveUp context.CancelCauseFunc) {
	if n, _ := io.Copy(io.Discard, lifeline); n == 0 {
		return
	}
	const why = "lexfs run has ended"
	giveUp(errors.New(why))
	if d.ready.wait() != nil {
		return
	}
	d.told.fire(why)
	if orphan := !d.dismissed.happened(); orphan && d.cfg.Node == 0 {
		d.cfg.Log.Warn().Msg("lexfs run has ended before its daemons; storing the job's data")
		askAll(d.wire, d.cfg.Nodes, methodLeave, none{})
	}
	d.dismissed.fire(none{})
}
