package site_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/jobtest"
)

// offline gives cmd a network of its own, for launchers that listen on every interface.
func offline(t *testing.T, cmd *exec.Cmd) *exec.Cmd {
	t.Helper()
	jobtest.NeedRoot(t)
	jobtest.Need(t, "unshare", "ip")
	inside := command(cmd.Dir, slices.Concat([]string{"unshare", "--net", "--uts", "sh", "-c",
		`ip link set lo up && hostname localhost && exec "$@"`, "sh"}, cmd.Args)...)
	inside.Env = cmd.Env
	return inside
}

// Each launcher starts three daemons. One node writes, and another reads it back.
func TestLaunchers(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	fakes, err := filepath.Abs("testdata")
	must(t, err)
	for name, c := range map[string]struct {
		real, fake string
		env, flags []string
	}{
		"PBS with PALS": {fake: "pals", env: []string{"PBS_JOBID=17[3].pbs", "PBS_NODEFILE=nodes", "PBS_NODENUM=0"}, flags: []string{"--cpus", "2"}},
		"Flux in Slurm": {fake: "flux", env: []string{"FLUX_URI=local:///absent", "FLUX_ENCLOSING_ID=ƒ2Ld8", "SLURM_JOB_ID=4", "SLURM_NODEID=0"}},
		"Hydra":         {real: "mpiexec.hydra", flags: []string{"--launcher", "mpiexec.hydra -n 3"}},
		"Open MPI": {real: "mpiexec.openmpi",
			flags: []string{"--launcher", "mpiexec.openmpi --allow-run-as-root --oversubscribe -n {nodes}", "--nodes", "3"}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for _, sub := range []string{"out", "0", "1", "2"} {
				must(t, os.Mkdir(filepath.Join(dir, sub), 0o755))
				t.Cleanup(func() { jobtest.ForceUnmount(filepath.Join(dir, sub)) })
			}
			write(t, filepath.Join(dir, "nodes"), []byte("a\na\nb\nb\nc\nc\n"), 0o644)
			data, lexfs := seed(t, dir, 9<<20), jobtest.Binary(t)
			cmd := command(dir, slices.Concat([]string{lexfs, "run", "out", "--mountpoint", "{node}", "--listen", "127.0.0.1", "--memory", "64M"},
				c.flags, []string{"--", "sh", "-c", `cp input 1/copy && cmp input 2/copy && "$0" status --json 0`, lexfs})...)
			cmd.Env = append(cmd.Env, c.env...)
			if c.fake != "" {
				cmd.Env = append(cmd.Env, "PATH="+filepath.Join(fakes, c.fake)+":"+os.Getenv("PATH"))
			} else {
				jobtest.Need(t, c.real)
				cmd = offline(t, cmd)
			}
			var status struct{ Peers []struct{ Node int } }
			must(t, json.Unmarshal([]byte(succeed(t, cmd).Stdout), &status))
			if len(status.Peers) != 3 {
				t.Errorf("the job had the nodes %v", status.Peers)
			}
			holds(t, filepath.Join(dir, "out", "copy"), data)
			jobtest.WantNames(t, filepath.Join(dir, "out"), "copy")
		})
	}
}

// A node without a daemon would write to the backing directly. The scheduler here names this machine and one
// more, and the launcher puts every task on this one, as Intel's does when it follows the scheduler's slots.
func TestNoNodeIsLeftUnmounted(t *testing.T) {
	t.Parallel()
	jobtest.NeedFUSE(t)
	host, err := os.Hostname()
	must(t, err)
	const stack = `sh -c 'for rank in $(seq 0 $(($0 - 1))); do PMI_RANK=$rank PMI_SIZE=$0 "$@" & done; wait' `
	for name, c := range map[string]struct {
		env   string
		flags []string
		want  string // empty if the job must run
	}{
		"one mount point":      {"PBS_NODEFILE=nodes", []string{"--launcher", stack + "2"}, "would both mount at"},
		"mount points apart":   {"PBS_NODEFILE=nodes", []string{"--launcher", stack + "2", "--mountpoint=m{node}"}, "no daemon runs on other"},
		"too few daemons":      {"PBS_NODEFILE=nodes", []string{"--launcher", stack + "1"}, "no daemon runs on other"},
		"no launcher is known": {"LSB_MCPU_HOSTS=" + host + " 4 other 4", nil, "no daemon runs on other"},
		"fewer on purpose":     {"PBS_NODEFILE=nodes", []string{"--launcher", stack + "1", "--nodes=1"}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			out := filepath.Join(dir, "out")
			must(t, os.Mkdir(out, 0o755))
			t.Cleanup(func() { jobtest.ForceUnmount(out) })
			write(t, filepath.Join(dir, "nodes"), []byte(host+"\n"+host+"\nother\n"), 0o644)
			cmd := command(dir, slices.Concat([]string{jobtest.Binary(t), "run", "out", "--listen=127.0.0.1", "--memory=32M"}, c.flags, []string{"--", "echo", "ran"})...)
			cmd.Env = append(cmd.Env, c.env)
			r := jobtest.Spawn(t, cmd).Wait()
			if refused := r.Code == exit.Unable && r.Stdout == ""; refused != (c.want != "") || !refused && r.Code != 0 {
				t.Errorf("status %d, output %q", r.Code, r.Stdout)
			}
			mentions(t, r.Stderr, c.want)
			jobtest.WantNames(t, dir, "nodes out")
			jobtest.WantNames(t, out, "")
		})
	}
}
