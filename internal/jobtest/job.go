package jobtest

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/counters"
)

// Options describe a job. The zero value is one node over a fresh directory.
type Options struct {
	Nodes   int      // by default, one for each entry of Backing
	Backing []string // one directory for all nodes, or each node's view of it
	Flags   []string // for every daemon; they override the default of --memory 64MiB
	Env     []string
	Job     string // the job's id, "test" by default

	// Prepare may change a daemon's command before it starts.
	Prepare func(node int, cmd *exec.Cmd)
}

// Job is one "lexfs mount" process for each node.
type Job struct {
	Mounts  []string
	Backing string // as node 0 sees it
	Daemons []*Process

	t       testing.TB
	options Options
	ended   bool
}

// Start returns once every node has mounted. A job that the test does not end itself is stopped when the
// test ends, and must then exit cleanly.
func Start(t testing.TB, o Options) *Job {
	t.Helper()
	j := New(t, o)
	for node := range j.Mounts {
		j.StartNode(node)
	}
	j.AwaitMounts()
	t.Cleanup(func() {
		if !j.ended && !t.Failed() {
			j.Stop()
		}
	})
	return j
}

// New makes a job's directories and starts no daemon.
func New(t testing.TB, o Options) *Job {
	t.Helper()
	NeedFUSE(t)
	if len(o.Backing) == 0 {
		o.Backing = []string{t.TempDir()}
	}
	if o.Nodes == 0 {
		o.Nodes = len(o.Backing)
	}
	if o.Job == "" {
		o.Job = "test"
	}
	j := &Job{Backing: o.Backing[0], Daemons: make([]*Process, o.Nodes), t: t, options: o}
	dir := t.TempDir()
	for node := range o.Nodes {
		mount := filepath.Join(dir, strconv.Itoa(node))
		if err := os.Mkdir(mount, 0o755); err != nil {
			t.Fatal(err)
		}
		j.Mounts = append(j.Mounts, mount)
		t.Cleanup(func() { ForceUnmount(mount) })
	}
	return j
}

// StartNode starts one daemon, with more flags if given, and does not wait for its mount.
func (j *Job) StartNode(node int, flags ...string) *Process {
	j.t.Helper()
	o := j.options
	cmd := Command(j.t, "mount", o.Backing[node%len(o.Backing)], j.Mounts[node], "--job", o.Job,
		"--node", strconv.Itoa(node), "--nodes", strconv.Itoa(o.Nodes), "--listen", "127.0.0.1", "--memory", "64MiB")
	cmd.Args = append(append(cmd.Args, o.Flags...), flags...)
	cmd.Env = append(cmd.Env, o.Env...)
	if o.Prepare != nil {
		o.Prepare(node, cmd)
	}
	j.Daemons[node] = Spawn(j.t, cmd)
	return j.Daemons[node]
}

// AwaitMounts waits until every node has mounted.
func (j *Job) AwaitMounts() {
	j.t.Helper()
	for node, mount := range j.Mounts {
		Eventually(j.t, "the mount of node "+strconv.Itoa(node), func() bool {
			if d := j.Daemons[node]; d.Exited() {
				j.t.Fatalf("node %d exited with status %d before it mounted", node, d.Wait().Code)
			}
			return Mounted(mount)
		})
	}
}

// Pid is the process id of a node's daemon.
func (j *Job) Pid(node int) int { return j.Daemons[node].Pid() }

// Path names a file as a node sees it through its mount.
func (j *Job) Path(node int, name string) string { return filepath.Join(j.Mounts[node], name) }

// Total returns the job's figures so far.
func (j *Job) Total() counters.Counters {
	j.t.Helper()
	var status struct{ Total counters.Counters }
	Must(j.t, json.Unmarshal([]byte(Lexfs(j.t, "status", "--json", j.Mounts[0]).Stdout), &status))
	return status.Total
}

// Stop ends the job, and fails the test unless every daemon exits with status 0.
func (j *Job) Stop() {
	j.t.Helper()
	for node, r := range j.End() {
		if r.Code != 0 {
			j.t.Errorf("node %d exited with status %d", node, r.Code)
		}
	}
}

// End unmounts the nodes that are still mounted and returns what each daemon left, whatever its status.
func (j *Job) End() []Result {
	j.t.Helper()
	var all sync.WaitGroup
	for node, mount := range j.Mounts {
		if !j.Daemons[node].Exited() && Mounted(mount) {
			p := Spawn(j.t, Command(j.t, "unmount", mount))
			all.Go(func() { p.Wait() })
		}
	}
	all.Wait()
	return j.Wait()
}

// Wait waits for the daemons to exit by themselves.
func (j *Job) Wait() []Result {
	j.t.Helper()
	j.ended = true
	results := make([]Result, len(j.Daemons))
	for node, d := range j.Daemons {
		results[node] = d.Wait()
	}
	return results
}

// Mounted reports whether something is mounted at dir, without touching it.
func Mounted(dir string) bool {
	all, _ := mountinfo.GetMounts(nil) // without /proc nothing could have been mounted
	return slices.ContainsFunc(all, func(m *mountinfo.Info) bool { return m.Mountpoint == dir })
}

// ForceUnmount removes what a killed daemon left at dir, if anything.
func ForceUnmount(dir string) {
	if Mounted(dir) && unix.Unmount(dir, unix.MNT_DETACH) != nil {
		_ = exec.Command("fusermount3", "-uz", dir).Run() // removing the directory reports a failure
	}
}
