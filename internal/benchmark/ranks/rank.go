package ranks

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/pagecache"
	"github.com/lexfs/lexfs/internal/benchmark/watch"
	"github.com/lexfs/lexfs/internal/site"
)

// Subcommand is the name under which this program must call Serve with two arguments.
const Subcommand = "bench-rank"

const (
	allRanks  = "all"
	nodeRanks = "node"
)

// Serve is one rank, if who is a number, or else the parent of the ranks on this machine.
func Serve(contactFile, who string) error {
	c, err := loadContact(contactFile)
	if err != nil {
		return err
	}
	switch who {
	case allRanks:
		return spawn(contactFile, 0, c.shape.Ranks())
	case nodeRanks:
		id, ok := site.Identify(os.Getenv)
		if !ok && c.nodes > 1 || id.Node < 0 {
			return errors.New("the launcher does not tell its tasks which node they are on")
		}
		each := c.shape.Ranks() / c.nodes
		return spawn(contactFile, id.Node*each, each)
	}
	index, err := strconv.Atoi(who)
	if err != nil {
		return err
	}
	return (&worker{shape: c.shape, index: index}).serve(c)
}

func spawn(contactFile string, first, count int) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	ranks, ctx := errgroup.WithContext(context.Background())
	for i := range count {
		cmd := exec.CommandContext(ctx, self, Subcommand, contactFile, strconv.Itoa(first+i))
		// A rank should cost what a C program costs: one thread, and no signals in its calls.
		cmd.Env = append(os.Environ(), "GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1")
		cmd.Stderr = os.Stderr
		ranks.Go(cmd.Run)
	}
	return ranks.Wait()
}

type worker struct {
	shape   lattice.Shape
	index   int
	data    []byte
	watcher *watch.Watcher
	reply   string // to the current step, with a space before it
}

func (w *worker) serve(c contact) error {
	conn, err := net.DialTimeout("tcp", c.addr, time.Minute)
	if err != nil {
		return fmt.Errorf("%w; choose a network that all nodes share with --interface", err)
	}
	defer conn.Close()
	host, err := os.Hostname()
	if err != nil {
		return err
	}
	fmt.Fprintf(conn, "%s %d %s\x00", c.token, w.index, host)
	for in := bufio.NewReader(conn); ; {
		order, err := in.ReadString(0)
		if err != nil {
			return nil // dismissed
		}
		verb, rest, _ := strings.Cut(order[:len(order)-1], " ")
		method, path, _ := strings.Cut(rest, " ")
		before := cpuTime()
		if err := w.step(Verb(verb), Method(method), path); err != nil {
			fmt.Fprintf(conn, "failed %v\x00", err)
		} else {
			fmt.Fprintf(conn, "ok %d%s\x00", cpuTime()-before, w.reply)
		}
		w.reply = ""
	}
}

func (w *worker) step(verb Verb, method Method, path string) error {
	switch verb {
	case Fill, Clear:
		return w.prepare(method, verb == Fill)
	case Write, Store, Read:
		return w.transfer(verb, method, path)
	case Check:
		defer w.free()
		for off, p := range w.runs(method) {
			if err := lattice.Check(p, off); err != nil {
				return err
			}
		}
		return nil
	case Sync:
		return pagecache.Sync(path)
	case Evict:
		return pagecache.Evict(path)
	case Warm:
		return pagecache.Warm(path)
	case Verify:
		return w.verify(path)
	case startWatch:
		return w.startWatch(path)
	case stopWatch:
		return w.stopWatch()
	}
	return fmt.Errorf("unknown step %q", verb)
}

func (w *worker) places(method Method) iter.Seq2[int64, int64] {
	if method == Raw {
		return w.shape.Piece(w.index)
	}
	return w.shape.Runs(w.index)
}

// runs gives each part of the buffer with its offset in the global file.
func (w *worker) runs(method Method) iter.Seq2[int64, []byte] {
	return func(yield func(int64, []byte) bool) {
		rest := w.data
		for off, n := range w.places(method) {
			if !yield(off, rest[:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}

// prepare touches every page, so that no page faults are left for the timed step.
func (w *worker) prepare(method Method, fill bool) (err error) {
	w.free()
	size := 0
	for _, n := range w.places(method) {
		size += int(n)
	}
	w.data, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
	if err != nil {
		return fmt.Errorf("allocating a block of %d bytes: %w", size, err)
	}
	if fill {
		for off, p := range w.runs(method) {
			lattice.Fill(p, off)
		}
	}
	return nil
}

func (w *worker) free() {
	if w.data != nil {
		_ = unix.Munmap(w.data) // fails only for a range that is not mapped
		w.data = nil
	}
}

func (w *worker) transfer(verb Verb, method Method, path string) (err error) {
	flags, call := unix.O_WRONLY|unix.O_CREAT, uintptr(unix.SYS_PWRITE64)
	if verb == Read {
		flags, call = unix.O_RDONLY, unix.SYS_PREAD64
	}
	fd, err := unix.Open(path, flags, 0o644)
	if errors.Is(err, unix.EEXIST) { // GlusterFS, when two clients race to create
		fd, err = unix.Open(path, unix.O_WRONLY, 0)
	}
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer func() {
		if closed := unix.Close(fd); err != nil {
			err = &os.PathError{Op: string(verb), Path: path, Err: err}
		} else if closed != nil {
			err = &os.PathError{Op: "close", Path: path, Err: closed}
		}
	}()
	if method == Blocks {
		err = move(call, fd, w.data, 0)
	} else {
		for off, p := range w.runs(method) {
			if err = move(call, fd, p, off); err != nil {
				break
			}
		}
	}
	if verb == Store && err == nil {
		err = os.NewSyscallError("fsync", unix.Fsync(fd))
	}
	return err
}

// move bypasses Go's scheduler, which would wake a second thread for every slow call.
func move(call uintptr, fd int, p []byte, off int64) error {
	for len(p) > 0 {
		n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)), uintptr(off), 0, 0)
		switch {
		case errno == unix.EINTR:
		case errno != 0:
			return errno
		case n == 0:
			return io.ErrUnexpectedEOF
		default:
			p, off = p[n:], off+int64(n)
		}
	}
	return nil
}

func (w *worker) verify(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil {
		return err
	} else if info.Size() != w.shape.Bytes() {
		return fmt.Errorf("%s has %d bytes and should have %d", path, info.Size(), w.shape.Bytes())
	}
	for off, n := range w.shape.Piece(w.index) {
		if err := lattice.CheckFile(file, off, n); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	return nil
}

func cpuTime() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // every Linux has this clock
	return now.Nano()
}
