package daemon

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/report"
)

// supervise starts two daemons as a launcher would, each with an input of its own. The supervisor gives up on a
// silent daemon much sooner than its peer does.
func supervise(t *testing.T) (j *jobtest.Job, s *Supervisor, inputs []*os.File) {
	t.Helper()
	j = jobtest.New(t, jobtest.Options{Nodes: 2, Flags: []string{"--run=r", "--peer-timeout=40s"}, Prepare: func(_ int, cmd *exec.Cmd) {
		stdin, input, err := os.Pipe()
		jobtest.Must(t, err)
		t.Cleanup(func() { stdin.Close(); input.Close() })
		_, err = input.WriteString("\n")
		jobtest.Must(t, err)
		cmd.Stdin, inputs = stdin, append(inputs, input)
	}})
	j.StartNode(0)
	j.StartNode(1)
	j.AwaitMounts()
	top, err := backing.OpenDir(j.Backing, backing.Options{})
	jobtest.Must(t, err)
	t.Cleanup(func() { top.Close() })
	s, err = FindJob(t.Context(), top, "test", "r")
	jobtest.Must(t, err)
	t.Cleanup(s.Close)
	_, err = s.Connect(t.Context(), 4*time.Second, false, zerolog.Nop())
	jobtest.Must(t, err)
	return j, s, inputs
}

func stop(t *testing.T, s *Supervisor) (statuses []report.Node, err error) {
	t.Helper()
	var stopped event[none]
	go func() {
		statuses, _, err = s.Stop(true, false)
		stopped.fire(none{})
	}()
	jobtest.Eventually(t, "the end of the job", stopped.happened)
	return statuses, err
}

func TestAJobEndsThoughItsSupervisorHasLostALiveNode(t *testing.T) {
	t.Parallel()
	for lost, name := range []string{"the coordinator", "another"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j, s, _ := supervise(t)
			jobtest.Must(t, os.WriteFile(j.Path(lost, "f"), []byte("data"), 0o644))
			j.Daemons[lost].Signal(syscall.SIGSTOP)
			jobtest.Eventually(t, "the supervisor to lose the node", func() bool { return s.wire.Ping(lost) != nil })
			j.Daemons[lost].Signal(syscall.SIGCONT)
			if statuses, err := stop(t, s); len(statuses) != 1 || err != nil {
				t.Errorf("%d nodes gave their figures, and the error is %v", len(statuses), err)
			}
			if text, err := os.ReadFile(j.Backing + "/f"); string(text) != "data" {
				t.Errorf("the file holds %q: %v", text, err)
			}
		})
	}
}

// The node's ranks may have gone on to write to the directory under its mount.
func TestAJobFailsIfAMountWentBeforeTheCommandEnded(t *testing.T) {
	t.Parallel()
	for _, cause := range []string{"the launcher closed", "something removed"} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			j, s, inputs := supervise(t)
			if cause == "the launcher closed" {
				jobtest.Must(t, inputs[1].Close())
			} else {
				f, err := os.Create(j.Path(1, "f")) // this keeps the kernel from telling the daemon
				jobtest.Must(t, err)
				defer f.Close()
				jobtest.ForceUnmount(j.Mounts[1])
			}
			jobtest.Eventually(t, "node 1's mount to go", func() bool { return !jobtest.Mounted(j.Mounts[1]) })
			if _, err := stop(t, s); err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("the job ended with %v", err)
			}
		})
	}
}

func TestManyWarningsDoNotCrowdOutANodesLastReply(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	dir, rules := t.TempDir(), t.TempDir()+"/rules.toml"
	deep := dir + strings.Repeat("/"+strings.Repeat("d", 250), 12)
	jobtest.Must(t, os.MkdirAll(deep, 0o755), os.WriteFile(rules, []byte(`keep_previous = ["*.dat"]`), 0o644))
	for i := range 200 { // each warning has the path twice
		jobtest.Must(t, os.WriteFile(fmt.Sprintf("%s/%d.dat", deep, i), []byte("old\n"), 0o644))
	}
	r := jobtest.Lexfs(t, "run", dir, "--memory=32M", "--rules", rules, "--", "sh", "-c", `cd "$0" && for f in *.dat; do echo new 1<>$f; done`, deep)
	if r.Code != 0 || !strings.Contains(r.Stderr, "rewritten in place") {
		t.Errorf("status %d, after %s", r.Code, r.Stderr[max(len(r.Stderr)-500, 0):])
	}
}
