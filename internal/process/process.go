// Package process says who is behind a call on the mount: which process, started by which others, and as
// part of which launch. That is the evidence by which a checkpoint's home tells one dump from another.
package process

import (
	"bytes"
	"os"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

// maxLine bounds how many of a process's ancestors are looked at.
const maxLine = 16

// An ID tells a process from every other, past or present, on any machine.
type ID struct {
	_     struct{} `cbor:",toarray"`
	Host  uint64
	Pid   int
	Start uint64 // in clock ticks since the boot
}

// A Caller is a process that has opened a file.
type Caller struct {
	Line   []ID // the process, its parent, and so on up; empty if it cannot be seen from here
	Launch Launch
}

// ID returns the process itself, or the zero ID.
func (c Caller) ID() ID {
	if len(c.Line) == 0 {
		return ID{}
	}
	return c.Line[0]
}

// Table reads /proc. Threads are given by the ids that FUSE passes, which are 0 for those that it cannot name.
type Table struct {
	mountpoint string
	host       uint64
	own        map[string]string // the daemon's environment
}

// NewTable returns the table of this machine's processes, for the mount at an absolute path.
func NewTable(mountpoint string) *Table {
	// Without these two, hosts are told apart by their names.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/pid")
	name, _ := os.Hostname()
	return &Table{mountpoint: mountpoint, host: xxhash.Sum64String(string(boot) + namespace + name), own: environment(os.Getpid())}
}

func procPath(id int, name string) string { return "/proc/" + strconv.Itoa(id) + "/" + name }

// Pid returns the process that a thread belongs to, or 0.
func (*Table) Pid(thread uint32) int {
	status, _ := os.ReadFile(procPath(int(thread), "status"))
	_, rest, _ := bytes.Cut(status, []byte("\nTgid:"))
	number, _, _ := bytes.Cut(rest, []byte("\n"))
	pid, _ := strconv.Atoi(string(bytes.TrimSpace(number)))
	return pid
}

// stat returns a process's id and parent, and whether it is running.
func (t *Table) stat(pid int) (id ID, parent int, running bool) {
	// Fields of proc_pid_stat(5), counted from the one after the command's name.
	const stateAt, parentAt, threadsAt, startAt = 0, 1, 17, 19
	text, _ := os.ReadFile(procPath(pid, "task/"+strconv.Itoa(pid)+"/stat"))
	fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
	if len(fields) <= startAt {
		return id, 0, false
	}
	id = ID{Host: t.host, Pid: pid}
	id.Start, _ = strconv.ParseUint(fields[startAt], 10, 64)
	parent, _ = strconv.Atoi(fields[parentAt])
	// A process whose first thread has exited shows as a zombie while its others run.
	return id, parent, !strings.ContainsAny(fields[stateAt], "ZX") || fields[threadsAt] != "1"
}

// Describe returns the process that a thread belongs to.
func (t *Table) Describe(thread uint32) (c Caller) {
	for pid := t.Pid(thread); pid != 0 && len(c.Line) < maxLine; {
		id, parent, running := t.stat(pid)
		if !running {
			break
		}
		c.Line, pid = append(c.Line, id), parent
	}
	if len(c.Line) > 0 {
		c.Launch = findLaunch(environment(int(thread)), t.own, func() string { return hydraAddress(c.Line[1:]) })
	}
	return c
}

// MvOperands returns the arguments of a thread that runs mv, and none for any other.
func (*Table) MvOperands(thread uint32) []string {
	if name, _ := os.ReadFile(procPath(int(thread), "comm")); string(name) != "mv\n" {
		return nil
	}
	return arguments(int(thread))
}

func arguments(id int) []string {
	text, _ := os.ReadFile(procPath(id, "cmdline"))
	return strings.Split(string(text), "\x00")
}

// Running reports whether a process of this machine has yet to exit.
func (t *Table) Running(id ID) bool {
	now, _, running := t.stat(id.Pid)
	return running && now == id
}

// Descriptors counts those by which a process or thread can write to a file of the mount. It finds none in a
// container that has the mount at another path.
func (t *Table) Descriptors(id int, path string) (n int) {
	dir, err := os.Open(procPath(id, "fd"))
	if err != nil {
		return 0
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1) // a process that is exiting has none
	fd, want, target := int(dir.Fd()), t.mountpoint+"/"+path, make([]byte, unix.PathMax)
	for _, name := range names {
		// The kernel calls a file deleted once a later lookup has been given another inode for its name.
		length, err := unix.Readlinkat(fd, name, target)
		if err != nil || string(bytes.TrimSuffix(target[:length], []byte(" (deleted)"))) != want {
			continue
		}
		var link unix.Stat_t
		if unix.Fstatat(fd, name, &link, unix.AT_SYMLINK_NOFOLLOW) == nil && link.Mode&unix.S_IWUSR != 0 {
			n++
		}
	}
	return n
}
