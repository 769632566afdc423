package site

import (
	"net"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"
)

func TestNotifier(t *testing.T) {
	defer goleak.VerifyNone(t)
	path := filepath.Join(t.TempDir(), "notify")
	socket, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("NOTIFY_SOCKET", path)
	t.Setenv("WATCHDOG_USEC", "30000")
	next := func() string {
		t.Helper()
		_ = socket.SetReadDeadline(time.Now().Add(time.Minute))
		buf := make([]byte, 512)
		n, _, err := socket.ReadFrom(buf)
		if err != nil {
			t.Fatal(err)
		}
		return string(buf[:n])
	}

	var healthy atomic.Bool
	var asked atomic.Int32
	n := Notify(zerolog.Nop(), func() bool { asked.Add(1); return healthy.Load() })
	defer n.Close()
	defer socket.Close()
	for asked.Load() < 2 {
		time.Sleep(time.Millisecond)
	}
	n.Ready()
	if got := next(); !strings.HasPrefix(got, "READY=1\n") {
		t.Errorf("a sick daemon's first message is %q", got)
	}
	n.Stopping()
	if got := next(); !strings.HasPrefix(got, "STOPPING=1\n") || !strings.HasSuffix(got, "\nEXTEND_TIMEOUT_USEC=30000000") {
		t.Errorf("Stopping sent %q", got)
	}
	if got := next(); got != "EXTEND_TIMEOUT_USEC=30000000" {
		t.Errorf("while draining it sent %q", got)
	}
	healthy.Store(true)
	for next() != "WATCHDOG=1" {
		continue
	}
}
