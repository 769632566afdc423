package site_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// scientist is the user that testdata/slurm.sh adds, inside its namespaces.
const scientist = 4242

// cluster is a real Slurm with the nodes n1 and n2, and lexfs's prolog and epilog.
type cluster struct {
	dir, prefix string
	holder      int // the process that owns the namespaces
}

func startCluster(t *testing.T) *cluster {
	t.Helper()
	jobtest.NeedRoot(t)
	jobtest.NeedFUSE(t)
	jobtest.Need(t, "slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "setpriv", "fusermount3", "systemctl", "logger", "pgrep")
	c := &cluster{dir: publicDir(t), prefix: install(t)}
	self, err := os.Executable()
	must(t, err)
	write(t, filepath.Join(c.dir, "systemctl"), read(t, self), 0o755)
	must(t, os.Symlink(c.prefix, filepath.Join(c.dir, "prefix")))

	cmd := command("", "unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child",
		"bash", "testdata/slurm.sh", c.dir, "PrologFlags=Alloc",
		"Prolog="+c.prefix+"/libexec/lexfs/slurm-prolog", "Epilog="+c.prefix+"/libexec/lexfs/slurm-epilog")
	lifeline, err := cmd.StdinPipe()
	must(t, err)
	p := jobtest.Spawn(t, cmd)
	t.Cleanup(func() {
		_ = lifeline.Close()
		p.Wait()
		logs, _ := filepath.Glob(filepath.Join(c.dir, "*.log"))
		for _, path := range logs {
			if log := string(read(t, path)); strings.Contains(log, "DATA RACE") {
				t.Errorf("%s:\n%s", path, log)
			} else if t.Failed() {
				t.Logf("%s:\n%s", path, log)
			}
		}
	})
	jobtest.Eventually(t, "Slurm to start", func() bool {
		if p.Exited() {
			t.Fatal("Slurm did not start")
		}
		return strings.Contains(p.Stdout(), "ready")
	})
	c.holder = p.Pid()
	return c
}

// command runs as root on the login node.
func (c *cluster) command(argv ...string) *exec.Cmd {
	ns := fmt.Sprintf("/proc/%d/ns/", c.holder)
	cmd := command("", slices.Concat([]string{"nsenter", "--net=" + ns + "net", "--uts=" + ns + "uts", "--ipc=" + ns + "ipc",
		"--mount=" + ns + "mnt", "--pid=" + ns + "pid_for_children", "--"}, argv)...)
	cmd.Env = []string{"PATH=" + c.prefix + "/bin:/usr/bin:/bin", "HOME=/run/home",
		"LEXFS_LISTEN=127.0.0.1", "LEXFS_MEMORY=64M", "GORACE=atexit_sleep_ms=0"}
	return cmd
}

func (c *cluster) run(t *testing.T, argv ...string) string {
	t.Helper()
	return succeed(t, c.command(argv...)).Stdout
}

// batch is one of the scientist's jobs on both nodes. It starts in dir, and writes to dir/out.
type batch struct {
	*cluster
	id, dir, out string
}

func (c *cluster) prepare(t *testing.T, name string) *batch {
	t.Helper()
	b := &batch{cluster: c, dir: filepath.Join(c.dir, name), out: filepath.Join(c.dir, name, "out")}
	for _, dir := range []string{b.dir, b.out} {
		must(t, os.Mkdir(dir, 0o755))
		must(t, os.Chown(dir, scientist, scientist))
	}
	return b
}

func (b *batch) path(name string) string { return filepath.Join(b.dir, name) }

func (b *batch) submit(t *testing.T, script string, options ...string) {
	t.Helper()
	write(t, b.path("job.sh"), []byte("#!/bin/sh\nset -e\n"+script+"\n"), 0o755)
	id := strconv.Itoa(scientist)
	b.id = strings.TrimSpace(b.run(t, slices.Concat([]string{"setpriv", "--reuid=" + id, "--regid=" + id, "--init-groups",
		"sbatch", "--parsable", "--nodes=2", "--time=30", "--chdir=" + b.dir, "--output=job.log"}, options, []string{b.path("job.sh")})...))
}

func (b *batch) log() string {
	log, _ := os.ReadFile(b.path("job.log"))
	return string(log)
}

// await waits for the job to create these files.
func (b *batch) await(t *testing.T, names ...string) {
	t.Helper()
	defer b.showLog(t)
	for _, name := range names {
		jobtest.Eventually(t, name, func() bool { _, err := os.Stat(b.path(name)); return err == nil })
	}
}

func (b *batch) showLog(t *testing.T) {
	if t.Failed() {
		t.Logf("job %s logged:\n%s", b.id, b.log())
	}
}

// ends waits until the epilog has run. The job must be in that state, and have left no
// process, no mount and no drained node.
func (b *batch) ends(t *testing.T, state string) {
	t.Helper()
	t.Cleanup(func() { b.showLog(t) })
	var got string
	jobtest.Eventually(t, "the end of job "+b.id, func() bool {
		time.Sleep(200 * time.Millisecond)
		got = strings.TrimSpace(b.run(t, "squeue", "--noheader", "--states=all", "--format=%T", "--jobs="+b.id))
		got = strings.Join(slices.Compact(strings.Fields(got)), " ") // a heterogeneous job has a line for each component
		return !strings.Contains(got, "ING")                         // PENDING, RUNNING, COMPLETING and the like
	})
	if got != state || strings.Contains(b.log(), "DATA RACE") {
		t.Errorf("the job ended %s, want %s and no data race", got, state)
	}
	processes, err := filepath.Glob(fmt.Sprintf("/proc/%d/root/proc/[0-9]*", b.holder))
	if len(processes) == 0 {
		t.Fatal("cannot see the cluster's processes:", err)
	}
	for _, process := range processes {
		for _, file := range []string{"cmdline", "mountinfo"} {
			text, _ := os.ReadFile(filepath.Join(process, file))
			for line := range strings.Lines(string(text)) {
				if strings.Contains(line, b.dir+"/") {
					t.Fatalf("the job left something in %s/%s: %q", process, file, line)
				}
			}
		}
	}
	if reasons := b.run(t, "sinfo", "--noheader", "--list-reasons"); reasons != "" {
		t.Errorf("nodes are drained: %s", reasons)
	}
}
