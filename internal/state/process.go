package state

import (
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

// A daemon on another machine shows that it lives in two ways, since neither is enough. It locks its
// journal, but many clusters keep locks local to a node. It renews the journal's time, but not while the
// job is suspended.
const (
	renewEvery = time.Minute
	lease      = 5 * time.Minute
)

// Process tells one daemon from every other, past or present.
type Process struct {
	Host   string `json:"host"`
	Pid    int    `json:"pid"`
	Kernel string `json:"kernel"` // the boot and the namespace in which Pid means something
	Start  string `json:"start"`
}

var self = sync.OnceValue(func() Process {
	p := Process{Pid: os.Getpid()}
	p.Host, _ = os.Hostname()
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, namespaceErr := os.Readlink("/proc/self/ns/pid")
	// In a new namespace that kept the old /proc, the numbers there are not ours.
	number, _ := os.Readlink("/proc/self")
	start, startErr := startTime(p.Pid)
	p.Kernel = strings.TrimSpace(string(boot))
	if errors.Join(bootErr, namespaceErr, startErr) == nil && number == strconv.Itoa(p.Pid) {
		p.Kernel, p.Start = p.Kernel+" "+namespace, start
	}
	return p
})

func (p Process) boot() string {
	boot, _, _ := strings.Cut(p.Kernel, " ")
	return boot
}

// startTime is in clock ticks since the boot. A process that has ended has none, reaped or not.
func startTime(pid int) (string, error) {
	text, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if err != nil {
		return "", err
	}
	const stateAt, startAt = 0, 19 // after the name, which may hold anything
	fields := strings.Fields(string(text[strings.LastIndexByte(string(text), ')')+1:]))
	if len(fields) <= startAt || fields[stateAt] == "Z" || fields[stateAt] == "X" {
		return "", fs.ErrNotExist
	}
	return fields[startAt], nil
}

// Running reports whether the process runs, and whether that can be known from here.
func (p Process) Running() (running, known bool) {
	if p.Start == "" || p.Kernel != self().Kernel {
		return false, false
	}
	start, err := startTime(p.Pid)
	if err != nil {
		// /proc may hide other users' processes.
		return false, !errors.Is(unix.Kill(p.Pid, 0), unix.EPERM)
	}
	return start == p.Start, true
}

// hold locks a journal until the descriptor that it returns is closed. That is nil where there are no locks.
func hold(f backing.File) *os.File {
	lock, err := os.OpenFile(string(f.Inode()), os.O_RDWR, 0)
	if err == nil && unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		_ = lock.Close()
		return nil
	}
	return lock
}

// lives judges the writer of a journal, erring towards life.
func lives(writer Process, f backing.File) bool {
	if running, known := writer.Running(); known {
		return running
	}
	if probe, err := os.Open(string(f.Inode())); err == nil {
		defer probe.Close()
		switch err := unix.Flock(int(probe.Fd()), unix.LOCK_SH|unix.LOCK_NB); {
		case errors.Is(err, unix.EWOULDBLOCK):
			return true
		case err == nil && writer.boot() != "" && writer.boot() == self().boot():
			return false // it ran in a container here, so even a local lock would show
		}
	}
	st, err := f.Stat()
	return err != nil || time.Since(time.Unix(st.Mtim.Unix())) < lease
}
