package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/jobtest"
)

func TestSIGTERMToEveryMount(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"--consistency=posix", "--drain=background"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			j := jobtest.Start(t, options(3, mode))
			r := newRank(t)
			closed := r.open(j.Path(1, "closed"))
			must(t, closed.write(1, 0, span), closed.close())
			var shared file
			for node := range 3 {
				shared = r.open(j.Path(node, "shared"))
				for off := int64(node) * 5000; off < 300_000; off += 15000 {
					must(t, shared.write(2, off, 5000))
				}
			}
			for _, d := range j.Daemons {
				d.Signal(syscall.SIGTERM)
			}
			for node, result := range j.Wait() {
				if wantExit(t, result, 0); jobtest.Mounted(j.Mounts[node]) {
					t.Errorf("node %d is still mounted", node)
				}
			}
			if shared.write(2, 0, 1) == nil {
				t.Error("a write was acknowledged after the end")
			}
			wantBytes(t, j.Backing+"/closed", 1, span)
			wantBytes(t, j.Backing+"/shared", 2, 300_000)
			wantSuspects(t, j.Backing, map[string]string{"shared": "interrupted"})
		})
	}
}

func TestSIGTERMAmidWrites(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(3))
	const each = 4608
	var acknowledged [3]int64
	var writers []<-chan error
	for node := range 3 {
		f := newRank(t).open(j.Path(node, fmt.Sprint(node)))
		must(t, f.write(1, 0, each))
		writers = append(writers, later(func() error {
			for acknowledged[node] = each; f.write(1, acknowledged[node], each) == nil; {
				acknowledged[node] += each
			}
			return nil
		}))
	}
	for _, d := range j.Daemons {
		d.Signal(syscall.SIGTERM)
	}
	for node, result := range j.Wait() {
		must(t, <-writers[node])
		wantExit(t, result, 0)
		name := filepath.Join(j.Backing, fmt.Sprint(node))
		if info, err := os.Stat(name); err == nil && info.Size() > acknowledged[node] {
			must(t, os.Truncate(name, acknowledged[node]))
		}
		wantBytes(t, name, 1, acknowledged[node])
	}
}

func TestWarningSignalsDoNotStopAMount(t *testing.T) {
	t.Parallel()
	j := jobtest.Start(t, options(2))
	f := newRank(t).open(j.Path(0, "f"))
	for i, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2} {
		must(t, f.write(i, 0, span))
		for _, d := range j.Daemons {
			d.Signal(sig)
		}
		awaitBytes(t, j.Backing+"/f", i, span)
	}
	must(t, f.close())
	j.Stop()
	wantNames(t, j.Backing, "f")
}

func awaitBytes(t *testing.T, name string, seed int, n int64) {
	t.Helper()
	want := pattern(seed, 0, n)
	jobtest.Eventually(t, "the sync of "+name, func() bool {
		got, _ := os.ReadFile(name)
		return slices.Equal(got, want)
	})
}

func TestRunServesOnAfterASignal(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		signal syscall.Signal
		group  bool // as a scheduler sends it
		pause  time.Duration
		status int
	}{
		"time limit":       {syscall.SIGTERM, true, 5 * time.Second, 0},
		"time limit fails": {syscall.SIGTERM, true, 0, 7},
		"TERM to run":      {syscall.SIGTERM, false, 0, 7},
		"USR1 to all":      {syscall.SIGUSR1, true, 0, 0},
		"USR2 to run":      {syscall.SIGUSR2, false, 0, 7},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			backing := t.TempDir()
			r, run := runRank(t, backing, 2)
			r.store("$LEXFS_DIR/0/before", 1, span)
			open := r.open("$LEXFS_DIR/1/open")
			must(t, open.write(2, 0, span), r.try(Order{Op: "trap"}))
			target := run.Pid()
			if c.group {
				target = -target
			}
			must(t, syscall.Kill(target, c.signal))
			if got, err := r.do(Order{Op: "signal"}); err != nil || got.N != int(c.signal) {
				t.Fatalf("the rank got signal %d (%v)", got.N, err)
			}
			awaitBytes(t, backing+"/open", 2, span)
			jobtest.Eventually(t, "the record", func() bool { return suspects(t, backing)["open"] == "interrupted" })
			time.Sleep(c.pause)
			must(t, open.close())
			r.store("$LEXFS_DIR/0/checkpoint", 3, span)
			r.exit(c.status)
			wantExit(t, run.Wait(), c.status)
			wantBytes(t, backing+"/checkpoint", 3, span)
			if c.status == 0 {
				wantNames(t, backing, "before checkpoint open")
			} else if found := suspects(t, backing); found["open"] != "interrupted" || found["before"] != "" {
				t.Errorf("check finds %v", found)
			}
		})
	}
}

// The script's success excuses the file that was merely open at the signal, and not one whose writer was killed.
func TestASignalDoesNotExcuseAKilledRank(t *testing.T) {
	t.Parallel()
	backing := t.TempDir()
	script, run := runRank(t, backing, 2)
	open := script.open("$LEXFS_DIR/0/open")
	must(t, open.write(1, 0, span), script.try(Order{Op: "trap"}))
	kill := func(name string) {
		victim, process := startRank(t)
		must(t, victim.open(script.dir+"/1/"+name).write(2, 0, span), syscall.Kill(victim.pid, syscall.SIGKILL))
		process.Wait() // its exit waits for its close, which makes the record
	}
	must(t, script.open("$LEXFS_DIR/0/shared").write(2, 0, span))
	kill("shared") // which the signal then finds open
	run.Signal(syscall.SIGUSR1)
	must(t, script.try(Order{Op: "signal"}))
	jobtest.Eventually(t, "the signal's record", func() bool { return suspects(t, backing)["open"] == "interrupted" })
	kill("later")
	script.exit(0)
	wantExit(t, run.Wait(), 0)
	wantSuspects(t, backing, map[string]string{"shared": "interrupted", "later": "interrupted"})
}

func TestASignalThatKillsTheCommand(t *testing.T) {
	t.Parallel()
	backing := t.TempDir()
	r, run := runRank(t, backing, 2)
	must(t, r.open("$LEXFS_DIR/1/open").write(1, 0, span), syscall.Kill(-run.Pid(), syscall.SIGTERM))
	wantExit(t, run.Wait(), 128+int(syscall.SIGTERM))
	wantBytes(t, backing+"/open", 1, span)
	wantSuspects(t, backing, map[string]string{"open": "interrupted"})
}

func TestSrunGetsOnlyTheSignalsThatItRelays(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	dir := t.TempDir()
	srun := filepath.Join(dir, "srun") // a shell by that name
	must(t, os.Symlink("/bin/sh", srun))
	run := jobtest.Spawn(t, jobtest.Command(t, "run", t.TempDir(), "--local-nodes=1", "--", srun, "-c",
		`trap 'echo killed the step; exit 1' TERM HUP; trap 'echo relayed; exit 0' USR1; echo ready; while :; do sleep 0.05; done`))
	jobtest.Eventually(t, "the command", func() bool { return run.Stdout() != "" })
	run.Signal(syscall.SIGTERM)
	jobtest.Eventually(t, "the warning", func() bool { return strings.Contains(run.Stderr(), "scancel") || run.Exited() })
	run.Signal(syscall.SIGUSR1)
	wantExit(t, run.Wait(), 0, "relayed")
}
