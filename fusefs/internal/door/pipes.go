package door

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxPipes bounds one daemon's pipes, and so the memory for their overflow.
	maxPipes = 16

	// patience is how long ranks wait for a pipe while none changes hands. Those who hold the pipes may be
	// stopped, or be waiting for memory that only the others' bytes will free.
	patience = 100 * time.Millisecond
)

// pipe holds one piece. Neither end blocks.
type pipe struct {
	r, w     int
	rights   []byte // both ends, as a control message: a rank that holds a read end cannot get SIGPIPE
	overflow []byte // for what a read cannot fit in the pipe's slots; it takes no memory until then
	share    int    // see takeShare
}

// newPipe returns nil if the system refuses any part of it.
func newPipe(share int) *pipe {
	var ends [2]int
	if unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		closeAll(share)
		return nil
	}
	p := &pipe{r: ends[0], w: ends[1], rights: unix.UnixRights(ends[:]...), share: share}
	_, err := unix.FcntlInt(uintptr(p.w), unix.F_SETPIPE_SZ, maxPiece)
	if err == nil {
		p.overflow, err = unix.Mmap(-1, 0, maxPiece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	}
	if err != nil {
		closeAll(p.r, p.w, share)
		return nil
	}
	return p
}

// holds reports whether exactly n bytes are in the pipe.
func (p *pipe) holds(n int) bool {
	held, err := unix.IoctlGetUint32(p.r, unix.TIOCINQ)
	return err == nil && int(held) == n
}

func (p *pipe) close() {
	_ = unix.Munmap(p.overflow) // it cannot fail for a whole mapping
	closeAll(p.r, p.w, p.share)
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd) // none is a file, so nothing can be lost
	}
}

// countShares returns how many pipes make a quarter of the user's allowance. Once all of that is in use, the
// kernel shrinks or refuses the application's own new pipes.
func countShares() int {
	allowance := 4 * 4 * maxPipes * maxPiece // enough for several daemons
	for _, limit := range []string{"soft", "hard"} {
		text, err := os.ReadFile("/proc/sys/fs/pipe-user-pages-" + limit)
		pages, _ := strconv.Atoi(strings.TrimSpace(string(text))) // 0 means no limit
		if err != nil {
			pages = 16384 // the kernel's default
		}
		if pages > 0 && pages < allowance/os.Getpagesize() {
			allowance = pages * os.Getpagesize()
		}
	}
	return allowance / 4 / maxPiece
}

// takeShare takes the right to one pipe: the first that is free among the first n. All of a user's daemons on
// a machine draw on one allowance, so a share is a name that a socket holds, and a daemon's death frees it.
func takeShare(prefix string, n int) (socket int, ok bool) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, false
	}
	for i := range n {
		if unix.Bind(socket, &unix.SockaddrUnix{Name: prefix + strconv.Itoa(i)}) == nil {
			return socket, true
		}
	}
	closeAll(socket)
	return 0, false
}

// pool makes pipes as they are needed, lends them in the order of asking, and closes those that lie idle.
type pool struct {
	prefix string // of the shares' names
	shares int
	idle   chan *pipe

	mu      sync.Mutex
	count   int           // idle or lent
	full    bool          // no more could be made when last tried
	moving  bool          // a pipe has changed hands within the patience
	stalled chan struct{} // closed when that is no longer so
	timer   *time.Timer
}

func newPool() *pool {
	p := &pool{prefix: fmt.Sprintf("@lexfs-pipe-%d-", os.Geteuid()), shares: countShares(), idle: make(chan *pipe, maxPipes)}
	p.timer = time.AfterFunc(patience, p.rest)
	return p
}

// take returns nil if no pipe can be had soon, or if gone is closed first.
func (p *pool) take(gone <-chan struct{}) *pipe {
	lent, stalled := p.takeNow()
	if stalled != nil {
		select {
		case lent = <-p.idle:
		case <-stalled:
		case <-gone:
		}
	}
	return lent
}

// takeNow returns a pipe, or else the end of the wait for one, or neither if it is no use waiting.
func (p *pool) takeNow() (lent *pipe, stalled <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	select {
	case lent = <-p.idle:
	default:
		lent = p.growLocked()
	}
	if lent != nil {
		p.movedLocked()
	} else if p.moving {
		stalled = p.stalled
	}
	return lent, stalled
}

func (p *pool) growLocked() (made *pipe) {
	if p.full || p.count == maxPipes {
		return nil
	}
	// Leaving about as many shares as it holds keeps one daemon from shutting out the next.
	if share, ok := takeShare(p.prefix, p.shares-p.count); ok {
		made = newPipe(share)
	}
	if made != nil {
		p.count++
	}
	p.full = made == nil && p.moving
	return made
}

// put takes a pipe back. One that is not clean may hold anything, or still be in a rank's hands.
func (p *pool) put(lent *pipe, clean bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.movedLocked()
	if !clean {
		lent.close()
		p.count, p.full = p.count-1, false
		return
	}
	p.idle <- lent
}

func (p *pool) movedLocked() {
	if !p.moving {
		p.moving, p.stalled = true, make(chan struct{})
	}
	p.timer.Reset(patience)
}

// rest sends away those who wait, and closes the idle pipes.
func (p *pool) rest() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.moving {
		close(p.stalled)
	}
	p.moving, p.full = false, false
	for {
		select {
		case idle := <-p.idle:
			idle.close()
			p.count--
		default:
			return
		}
	}
}
