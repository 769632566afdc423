package site

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/rs/zerolog"
)

// While a daemon drains, it asks systemd every extendEvery for extendBy more.
const (
	extendEvery = time.Second
	extendBy    = 30 * time.Second
)

// Notifier keeps systemd informed. Outside a unit it does nothing.
type Notifier struct {
	log      zerolog.Logger
	warned   sync.Once
	stopping sync.Once
	closing  sync.Once
	closed   chan struct{}
	tickers  sync.WaitGroup
}

// Notify starts to feed the unit's watchdog, for as long as healthy says so.
func Notify(log zerolog.Logger, healthy func() bool) *Notifier {
	n := &Notifier{log: log, closed: make(chan struct{})}
	limit, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		log.Warn().Err(err).Msg("cannot read the watchdog's settings")
	}
	if limit > 0 {
		n.every(limit/3, func() {
			if healthy == nil || healthy() {
				n.send(daemon.SdNotifyWatchdog)
			}
		})
	}
	return n
}

// Ready says that the mount works.
func (n *Notifier) Ready() { n.send(daemon.SdNotifyReady + "\nSTATUS=Mounted") }

// Stopping holds off the unit's stop time-out until Close: a kill in the middle
// of a drain would lose data.
func (n *Notifier) Stopping() {
	n.stopping.Do(func() {
		extend := fmt.Sprintf("EXTEND_TIMEOUT_USEC=%d", extendBy.Microseconds())
		n.send(daemon.SdNotifyStopping + "\nSTATUS=Storing the job's data\n" + extend)
		n.every(extendEvery, func() { n.send(extend) })
	})
}

// Close ends all messages.
func (n *Notifier) Close() {
	n.stopping.Do(func() {})
	n.closing.Do(func() { close(n.closed) })
	n.tickers.Wait()
}

func (n *Notifier) every(period time.Duration, f func()) {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return
	}
	n.tickers.Go(func() {
		ticker := time.NewTicker(period)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				f()
			case <-n.closed:
				return
			}
		}
	})
}

func (n *Notifier) send(message string) {
	if _, err := daemon.SdNotify(false, message); err != nil {
		n.warned.Do(func() { n.log.Warn().Err(err).Msg("cannot notify systemd") })
	}
}
