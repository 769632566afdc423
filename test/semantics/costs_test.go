package semantics

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// traced returns the start of a command that logs the calls on files.
func traced(log string) []string {
	return []string{"strace", "--seccomp-bpf", "-f", "-y", "-s256", "-o", log, "-e", "trace=%file,%fstat,fstatfs,close,fcntl,read,pread64,getdents64"}
}

// callsUnder counts the calls in a trace that name a directory or anything under it.
func callsUnder(dir, trace string) (calls int) {
	for line := range strings.Lines(trace) {
		if strings.Contains(line, dir) && !strings.Contains(line, " resumed>") {
			calls++
		}
	}
	return calls
}

func TestNamesCostFewBackingCalls(t *testing.T) {
	jobtest.Need(t, "strace")
	log := filepath.Join(t.TempDir(), "trace")
	job := jobtest.Start(t, jobtest.Options{Prepare: func(_ int, cmd *exec.Cmd) {
		cmd.Path, _ = exec.LookPath("strace")
		cmd.Args = append(traced(log), cmd.Args...)
	}})
	marks := 0
	mark := func() (offset int) {
		marks++
		name := fmt.Sprintf("mark.%d.", marks)
		_, _ = os.Lstat(job.Path(0, name))
		jobtest.Eventually(t, "the trace to show "+name, func() bool {
			text, _ := os.ReadFile(log)
			offset = strings.Index(string(text), name)
			return offset >= 0
		})
		return offset
	}
	count := func(do func()) int {
		from := mark()
		do()
		to := mark()
		text, err := os.ReadFile(log)
		must(t, err)
		return callsUnder(job.Backing, string(text[from:to])) - 1 // the second mark's own
	}

	t.Run("a stat eight directories deep", func(t *testing.T) {
		var counts []int
		for try := range 5 { // a walk that the scheduler interrupts costs more
			name := fmt.Sprint(try, "/b/c/d/e/f/g/h/file")
			must(t, os.MkdirAll(filepath.Join(job.Backing, filepath.Dir(name)), 0o755), os.WriteFile(filepath.Join(job.Backing, name), nil, 0o644))
			counts = append(counts, count(func() { must(t, unix.Stat(job.Path(0, name), new(unix.Stat_t))) }))
		}
		if t.Log(counts); slices.Min(counts) < 9 || slices.Min(counts) > 12 {
			t.Errorf("it made %v calls, want about one for each element", counts)
		}
	})
	t.Run("statfs is shared, and does not stay old", func(t *testing.T) {
		const times = 200
		statfs := func() { must(t, unix.Statfs(job.Mounts[0], new(unix.Statfs_t))) }
		if calls := count(func() {
			for range times {
				statfs()
			}
		}); calls > times/2 {
			t.Errorf("%d of them made %d calls", times, calls)
		}
		jobtest.Eventually(t, "the backing to be asked again", func() bool { return count(statfs) > 0 })
	})
	t.Run("import numpy", func(t *testing.T) {
		const python, packages = "/usr/bin/python3", "/venv/lib/python3/site-packages"
		numpy, err := exec.Command(python, "-c", "import numpy; print(numpy.__path__[0], end='')").Output()
		if err != nil {
			jobtest.Skip(t, "%s has no numpy", python)
		}
		shell(t, `mkdir -p "$2" && cp -a "$1" "$2"`, string(numpy), job.Backing+packages)
		const load = `PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$1 "${@:2}" -c 'import numpy'`
		own := filepath.Join(t.TempDir(), "trace")
		shell(t, load, slices.Concat([]string{job.Backing + packages}, traced(own), []string{python})...)
		text, err := os.ReadFile(own)
		must(t, err)
		direct, mounted := callsUnder(job.Backing, string(text)), count(func() { shell(t, load, job.Mounts[0]+packages, python) })
		if t.Logf("%d calls, and %d directly", mounted, direct); mounted < direct || mounted > 6*direct {
			t.Error("want about one call for each element of each path")
		}
	})
}

func TestOpenMPIsLockProbesAreNotRecorded(t *testing.T) {
	job := start(t, 1)
	create(t, job.Path(0, "out.locktest.12"))
	create(t, job.Path(0, "out.locktest.12x")) // any other new file is in the journal when its open returns
	journals, err := filepath.Glob(job.Backing + "/.lexfs-*/*/journal.0")
	if err != nil || len(journals) != 1 {
		t.Fatal(journals, err)
	}
	text, err := os.ReadFile(journals[0])
	must(t, err)
	if strings.Contains(string(text), `"out.locktest.12"`) || !strings.Contains(string(text), `"out.locktest.12x"`) {
		t.Errorf("the journal has %q", strings.TrimRight(string(text), "\x00"))
	}
}

func TestEveryThreadOfADaemonMayWakeLate(t *testing.T) {
	jobtest.NeedRoot(t) // to see another process's slack
	job := jobtest.Start(t, jobtest.Options{Prepare: func(_ int, cmd *exec.Cmd) { cmd.Path = jobtest.PlainBinary(t) }})
	for _, thread := range jobtest.Names(t, fmt.Sprintf("/proc/%d/task", job.Pid(0))) {
		slack, err := os.ReadFile("/proc/" + thread + "/timerslack_ns")
		if ended := errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH); !ended && string(slack) != "1000000\n" {
			t.Errorf("thread %s has %q, %v", thread, slack, err)
		}
	}
}

func TestALinkThatReplacesADirectoryIsNotFollowed(t *testing.T) {
	job := start(t, 1)
	outside := t.TempDir()
	must(t, os.WriteFile(outside+"/secret", nil, 0o644), os.MkdirAll(job.Path(0, "a/b"), 0o755))
	dir := open(t, job.Path(0, "a/b"), os.O_RDONLY)
	must(t, os.Remove(job.Backing+"/a/b"), os.Symlink(outside, job.Backing+"/a/b"))
	refused(t, "a stat through the link", unix.Fstatat(fd(dir), "secret", new(unix.Stat_t), 0), unix.ENOTDIR)
}

func TestWaitingWritesHoldUpNothingElse(t *testing.T) {
	const writers, size, memory = 180, 1 << 20, 16 << 20
	job := jobtest.Start(t, jobtest.Options{Nodes: 2, Flags: []string{"--extent", fmt.Sprint(extent), "--memory", fmt.Sprint(memory), "--peer-timeout", "5m"},
		Prepare: func(_ int, cmd *exec.Cmd) { cmd.Path = jobtest.PlainBinary(t) }}) // the race detector multiplies memory
	want := noise(1, size+writers)
	other := create(t, job.Path(1, "shared"))
	put(t, other, 0, want[:1])

	threads, begin, done := make([]int, writers), make([]chan struct{}, writers), make(chan error, writers)
	for i := range writers {
		begin[i] = make(chan struct{})
		go func() {
			runtime.LockOSThread() // each thread has an inode of its own, as each rank would
			defer runtime.UnlockOSThread()
			f, err := os.OpenFile(job.Path(0, "shared"), os.O_WRONLY, 0)
			threads[i] = unix.Gettid()
			done <- err
			<-begin[i]
			_, err = f.WriteAt(want[i:][:size], int64(i)*size)
			done <- errors.Join(err, f.Close())
		}()
		must(t, <-done)
	}
	job.Daemons[1].Signal(unix.SIGSTOP)
	defer job.Daemons[1].Signal(unix.SIGCONT)
	for i, thread := range threads {
		close(begin[i])
		jobtest.Eventually(t, fmt.Sprint("write ", i, " to begin"), func() bool {
			call, _ := os.ReadFile(fmt.Sprintf("/proc/self/task/%d/syscall", thread))
			return len(done) > 0 || strings.HasPrefix(string(call), fmt.Sprint(unix.SYS_PWRITE64, " "))
		})
		answered := make(chan error, 1)
		go func() {
			dir := job.Path(0, fmt.Sprint(i))
			answered <- errors.Join(os.Mkdir(dir, 0o755), unix.Stat(dir, new(unix.Stat_t)))
		}()
		select {
		case err := <-answered:
			must(t, err)
		case <-time.After(time.Minute):
			t.Fatalf("%d waiting writes hold up a mkdir or a stat", i+1)
		}
	}
	if len(done) > 0 {
		t.Fatalf("a write did not wait for the stopped node: %v", <-done)
	}

	job.Daemons[1].Signal(unix.SIGCONT)
	for range writers {
		must(t, <-done)
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", job.Pid(0)))
	_, peak, _ := strings.Cut(string(status), "VmHWM:")
	var kibibytes int
	_, scanErr := fmt.Sscan(peak, &kibibytes)
	must(t, err, scanErr)
	if t.Logf("the daemon peaked at %d MiB", kibibytes>>10); kibibytes<<10 > memory+(64+80)<<20 {
		t.Error("want at most 64 MiB for writes and 80 for the daemon itself, beyond --memory")
	}
	got := make([]byte, size)
	for i := range writers {
		_, err := other.ReadAt(got, int64(i)*size)
		must(t, err)
		same(t, fmt.Sprint("write ", i), got, want[i:][:size])
	}
}
