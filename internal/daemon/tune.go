package daemon

import (
	"net/netip"
	"os"
	"runtime/debug"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/shuffle"
)

const (
	// What the heap may hold beyond its part of --memory: the kernel's requests, and connections.
	heapFloor   = 64 << 20
	heapPerPeer = 128 << 10

	// timerSlack is how late the kernel may wake a thread that sleeps.
	timerSlack = time.Millisecond
)

// mostPrepared returns how much memory a daemon may touch before it is needed. One that listens on loopback
// shares its machine with all the other nodes of its job.
func mostPrepared(addr string, nodes int) int64 {
	const alone, together = 128 << 20, 512 << 20
	if own, _ := netip.ParseAddrPort(addr); own.Addr().IsLoopback() {
		return min(alone, together/int64(nodes))
	}
	return alone
}

// tuneProcess sets up the runtime and the process for a daemon's work.
func (d *Daemon) tuneProcess() {
	c := &d.cfg
	_ = os.Chdir("/") // only so as to keep no directory busy

	// Extents lie outside the heap. Messages lie in it, and left alone the collector lets it double.
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(heapFloor + 4*shuffle.ReceiveShare(c.Memory) + int64(c.Nodes)*heapPerPeer)
	}
	// The heap is small, and each request from the kernel is read into 1 MiB of it. So at Go's own pace the first
	// few calls of a burst would each start a collection. A small budget cannot spare the room to avoid that.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(int(min(max(c.Memory>>20, 100), 400)))
	}

	// While any thread is in a system call, the runtime's monitor wakes every 20 µs. That was a third of the
	// daemon's context switches. Only a build with cgo refuses this call.
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(timerSlack), 0)

	// Go has raised the limit on descriptors as far as the hard one allows. A peer can cost six.
	var limit unix.Rlimit
	if need := uint64(256 + 6*c.Nodes); unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && limit.Cur < need {
		c.Log.Warn().Msgf("this daemon may need %d descriptors and can have %d; raise `ulimit -Hn`", need, limit.Cur)
	}
}
