package faults

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestDaemonDies(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		how    string
		victim int
	}{{"killed", 0}, {"killed", 2}, {"stopped", 0}, {"stopped", 1}, {"cut off", 0}, {"cut off", 2}} {
		t.Run(fmt.Sprint(c.how, " ", c.victim), func(t *testing.T) {
			t.Parallel()
			o := options(3, quickDeath)
			var cut func()
			if c.how == "cut off" {
				o.Prepare, cut = twoNetworks(t, c.victim)
			}
			j := jobtest.Start(t, o)
			daemonDies(t, j, c.victim, map[string]func(){
				"killed":  func() { j.Daemons[c.victim].Signal(syscall.SIGKILL) },
				"stopped": func() { j.Daemons[c.victim].Signal(syscall.SIGSTOP) },
				"cut off": cut,
			}[c.how])

			// A daemon that comes back, or was never away, must not take itself for a job that went well.
			if c.how != "killed" {
				j.Daemons[c.victim].Signal(syscall.SIGCONT)
				wantExit(t, jobtest.Lexfs(t, "sync", j.Mounts[c.victim]), 1)
			}
			wantExit(t, jobtest.Lexfs(t, "unmount", j.Mounts[c.victim]), 1)
			if r := j.Wait()[c.victim]; r.Code == 0 || jobtest.Mounted(j.Mounts[c.victim]) {
				t.Errorf("the victim exited with %d, or is still mounted", r.Code)
			}
			wantBytes(t, j.Backing+"/synced", 1, span)
			found := suspects(t, j.Backing)
			if found["synced"] != "" || found["open0"] != "incomplete" {
				t.Errorf("check finds %v", found)
			}
		})
	}
}

// daemonDies checks what the survivors do, and ends them.
func daemonDies(t *testing.T, j *jobtest.Job, victim int, strike func()) {
	a, b := (victim+1)%3, (victim+2)%3
	r, holder, waiter := newRank(t), newRank(t), newRank(t)
	r.store(j.Path(victim, "synced"), 1, span)

	// Among so many files the victim is all but sure to be a home, and it owns part of each.
	const piece = 100
	var open []file
	for i := range 12 {
		f := r.open(j.Path(a, fmt.Sprint("open", i)))
		r.open(j.Path(b, fmt.Sprint("open", i))) // a file of one node would have no other owner
		for e := range int64(3) {
			must(t, f.write(2, e*extent, piece))
		}
		open = append(open, f)
	}
	must(t, holder.open(j.Path(victim, "lock")).lock())
	wanted := waiter.open(j.Path(b, "lock"))
	woken := later(wanted.lock)
	strike()

	for i, f := range open {
		wantErr(t, fmt.Sprint("write to file ", i), f.write(2, 3*extent, span), unix.EIO)
		wantErr(t, fmt.Sprint("fsync of file ", i), f.sync(), unix.EIO)
	}
	wantErr(t, "the wait for the dead node's lock", <-woken, unix.EIO)
	wantExit(t, jobtest.Lexfs(t, "sync", j.Mounts[b]), 1, fmt.Sprintf("node %d died", victim), "open0")
	r.exit(0)
	waiter.exit(0)

	for _, node := range []int{a, b} {
		wantExit(t, jobtest.Lexfs(t, "unmount", j.Mounts[node]), 1)
	}
	for _, node := range []int{a, b} {
		wantExit(t, j.Daemons[node].Wait(), 1, fmt.Sprintf("node %d died", victim), "open0:", "open11:")
		if jobtest.Mounted(j.Mounts[node]) {
			t.Errorf("node %d is still mounted", node)
		}
	}
	for i := range open {
		got, err := os.ReadFile(filepath.Join(j.Backing, fmt.Sprint("open", i)))
		must(t, err)
		got, stored := append(got, make([]byte, 3*extent)...), 0
		for e := range int64(3) {
			if slices.Equal(got[e*extent:][:piece], pattern(2, e*extent, piece)) {
				stored++
			}
		}
		if stored < 2 {
			t.Errorf("the two survivors stored %d pieces of file %d", stored, i)
		}
	}
}

func TestAClaimsHolderDies(t *testing.T) {
	t.Parallel()
	const run = 700
	j := jobtest.Start(t, options(2, quickDeath))
	reader, writer := newRank(t).open(j.Path(0, "f")), newRank(t).open(j.Path(1, "f"))
	var last int64
	jobtest.Eventually(t, "a steady writer to use a claim", func() bool {
		for range 40 {
			last += 2 * run
			must(t, writer.write(1, last, run))
		}
		return j.Total().WritesClaimed > 0
	})
	// The victim's batch may or may not have left it, and nobody else can know.
	must(t, writer.write(1, last+2*run, run))
	j.Daemons[1].Signal(syscall.SIGKILL)
	wantErr(t, "fsync", reader.sync(), unix.EIO)
	wantErr(t, "a read of the last write", reader.read(1, last+2*run, run), unix.EIO)
	wantExit(t, jobtest.Lexfs(t, "unmount", j.Mounts[0]), 1)
	wantExit(t, j.Daemons[0].Wait(), 1, "node 1 died", "f:")
	wantExit(t, jobtest.Lexfs(t, "unmount", j.Mounts[1]), 1)
	j.Wait()
	wantSuspects(t, j.Backing, map[string]string{"f": "incomplete"})
}

// namespaces are two networks of the test's own, its sides 0 and 1.
type namespaces struct {
	t    *testing.T
	pids [2]string
}

func newNamespaces(t *testing.T) namespaces {
	jobtest.NeedRoot(t)
	jobtest.Need(t, "ip", "nsenter")
	n := namespaces{t: t}
	for side := range n.pids {
		holder := exec.Command("sleep", "1000")
		holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		n.pids[side] = strconv.Itoa(jobtest.Spawn(t, holder).Pid())
		n.ip(side, "link set lo up")
	}
	return n
}

func (n namespaces) ip(side int, words string) {
	n.t.Helper()
	if out, err := exec.Command("nsenter", strings.Fields("--net --target "+n.pids[side]+" ip "+words)...).CombinedOutput(); err != nil {
		n.t.Fatalf("ip %s: %v: %s", words, err, out)
	}
}

// connect lays a cable between the sides, whose addresses are subnet.1 and subnet.2.
func (n namespaces) connect(name, subnet string) {
	n.ip(0, fmt.Sprintf("link add %s type veth peer name %[1]s netns %s", name, n.pids[1]))
	for side := range n.pids {
		n.ip(side, fmt.Sprintf("address add %s.%d/24 dev %s", subnet, side+1, name))
		n.ip(side, "link set "+name+" up")
	}
}

func (n namespaces) enter(side int, cmd *exec.Cmd, flags ...string) {
	cmd.Path, _ = exec.LookPath("nsenter")
	cmd.Args = slices.Concat([]string{"nsenter", "--target", n.pids[side], "--net"}, cmd.Args, flags)
}

// twoNetworks puts one node in a network namespace of its own and the rest in another, with a cable between.
func twoNetworks(t *testing.T, alone int) (prepare func(int, *exec.Cmd), cut func()) {
	n := newNamespaces(t)
	n.connect("cable", "192.0.2")
	return func(node int, cmd *exec.Cmd) {
		side := 0
		if node == alone {
			side = 1
		}
		n.enter(side, cmd, fmt.Sprint("--listen=192.0.2.", side+1))
	}, func() { n.ip(0, "link set cable down") }
}

// daemonOf finds a daemon among the children of lexfs run.
func daemonOf(t *testing.T, run *jobtest.Process, node int) int {
	t.Helper()
	all, err := filepath.Glob("/proc/[0-9]*")
	must(t, err)
	for _, dir := range all {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if group, _ := unix.Getpgid(pid); group == run.Pid() {
			if args, _ := os.ReadFile(dir + "/cmdline"); strings.Contains(string(args), fmt.Sprintf("\x00--node=%d\x00", node)) {
				return pid
			}
		}
	}
	t.Fatalf("node %d has no daemon", node)
	return 0
}

func TestRunOutlivesADaemon(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		signal syscall.Signal
		nodes  int
	}{"killed": {syscall.SIGKILL, 3}, "stopped": {syscall.SIGSTOP, 3}, "the only one": {syscall.SIGKILL, 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backing := t.TempDir()
			r, run := runRank(t, backing, c.nodes, quickDeath)
			r.store("$LEXFS_DIR/0/synced", 1, span)
			f := r.open("$LEXFS_DIR/0/result")
			must(t, f.write(2, 0, span), syscall.Kill(daemonOf(t, run, 0), c.signal))
			if f.sync() == nil { // this waits in the victim's own mount
				t.Error("fsync succeeded")
			}
			r.exit(0)
			wantExit(t, run.Wait(), 1, "node 0 died", "result:")
			wantBytes(t, backing+"/synced", 1, span)
			wantSuspects(t, backing, map[string]string{"result": "incomplete"})
			wantNames(t, r.dir, "")
		})
	}
}

func TestDaemonsOutliveRun(t *testing.T) {
	t.Parallel()
	backing := t.TempDir()
	r, run := runRank(t, backing, 2)
	must(t, r.open("$LEXFS_DIR/1/open").write(1, 0, span))
	daemons := []int{daemonOf(t, run, 0), daemonOf(t, run, 1)}
	run.Signal(syscall.SIGKILL)
	awaitGone(t, daemons...)
	r.exit(0)
	wantBytes(t, backing+"/open", 1, span)
	wantSuspects(t, backing, map[string]string{"open": "interrupted"})
	if jobtest.Mounted(r.dir+"/0") || jobtest.Mounted(r.dir+"/1") {
		t.Error("a mount is left")
	}
}

func awaitGone(t *testing.T, pids ...int) {
	t.Helper()
	for _, pid := range pids {
		jobtest.Eventually(t, "the end of a process", func() bool {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
			return err != nil || strings.Contains(string(stat), ") Z ")
		})
	}
}

func TestASuspendedJobIsNotDead(t *testing.T) {
	t.Parallel()
	backing := t.TempDir()
	r, run := runRank(t, backing, 3, quickDeath)
	f := r.open("$LEXFS_DIR/1/f")
	must(t, f.write(1, 0, extent), syscall.Kill(-run.Pid(), syscall.SIGSTOP))
	time.Sleep(4 * time.Second)
	must(t, syscall.Kill(-run.Pid(), syscall.SIGCONT), f.write(1, extent, span-extent), f.close())
	r.exit(0)
	wantExit(t, run.Wait(), 0)
	wantBytes(t, backing+"/f", 1, span)
}

func TestNodeZeroDiesWhileOthersWait(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(4, quickDeath))
	newRank(t).store(j.Path(3, "f"), 1, span)
	for node := range 3 {
		wantExit(t, jobtest.Lexfs(t, "unmount", j.Mounts[node]), 0)
	}
	j.Daemons[0].Signal(syscall.SIGKILL)
	j.Daemons[1].Signal(syscall.SIGKILL)
	for _, r := range j.End()[2:] {
		wantExit(t, r, 1, "nodes 0-1 died")
	}
	wantBytes(t, j.Backing+"/f", 1, span)
	wantSuspects(t, j.Backing, nil)
}

func TestRankDies(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(2))
	victim, heir := newRank(t), newRank(t)
	f := victim.open(j.Path(0, "f"))
	must(t, f.lock(), f.write(1, 0, span))
	next := heir.open(j.Path(1, "f"))
	granted := later(next.lock)
	writing := later(func() error { return f.write(1, span, 32<<20) })
	jobtest.Eventually(t, "the long write", func() bool {
		info, err := os.Stat(j.Backing + "/f")
		return err == nil && info.Size() > 2*span
	})
	must(t, syscall.Kill(victim.pid, syscall.SIGKILL), <-granted, next.read(1, 0, 2*span), next.close())
	if <-writing == nil {
		t.Log("the write ended before the rank did")
	}
	j.Stop()
	info, err := os.Stat(j.Backing + "/f")
	must(t, err)
	wantBytes(t, j.Backing+"/f", 1, info.Size())
	wantSuspects(t, j.Backing, map[string]string{"f": "interrupted"})
}

func TestRankIsPeltedWithSignals(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(3))
	r := newRank(t)
	must(t, r.try(Order{Op: "trap"}))
	const writes, each = 8, 1<<20 + 17
	done := later(func() (err error) {
		f := r.open(j.Path(0, "f"))
		for i := int64(0); i < writes && err == nil; i++ {
			if err = f.write(1, i*each, each); err == nil {
				err = f.read(1, i*each, each)
			}
		}
		return errors.Join(err, f.sync(), f.close())
	})
	for len(done) == 0 {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", r.pid))
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			_ = unix.Tgkill(r.pid, id, unix.SIGUSR1) // it may have ended
		}
		time.Sleep(time.Millisecond)
	}
	must(t, <-done)
	j.Stop()
	wantBytes(t, j.Backing+"/f", 1, writes*each)
	wantNames(t, j.Backing, "f")
}

func TestTheSummarySaysWhoseFiguresAreMissing(t *testing.T) {
	t.Parallel()
	r, run := runRank(t, t.TempDir(), 3, quickDeath)
	r.store("$LEXFS_DIR/0/f", 1, 1<<20)
	children, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", run.Pid()))
	for _, list := range children {
		pids, _ := os.ReadFile(list)
		for pid := range strings.FieldsSeq(string(pids)) {
			if args, _ := os.ReadFile("/proc/" + pid + "/cmdline"); strings.Contains(string(args), "--node=2") {
				n, err := strconv.Atoi(pid)
				must(t, err, syscall.Kill(n, syscall.SIGKILL))
			}
		}
	}
	r.exit(0)
	wantExit(t, run.Wait(), 1, "the last figures of node 2 are missing")
}
