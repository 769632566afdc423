package site

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
)

// onlyProgram leaves nothing on the PATH but one program, which prints output.
func onlyProgram(t *testing.T, name, output string) {
	t.Helper()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, name), []byte("#!/bin/sh\necho '"+output+"'\n"), 0o755); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir)
}

const hetJob = "SLURM_JOB_ID=7 SLURM_HET_SIZE=2 SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST_HET_GROUP_0=a " +
	"SLURM_JOB_NODELIST_HET_GROUP_1=b[1-2] SLURM_CPUS_PER_TASK_HET_GROUP_1=4"

func TestDaemonsTakeNoSlingshotNetworkID(t *testing.T) {
	for config, want := range map[string]bool{
		"SwitchType = switch/hpe_slingshot\nSLURM_VERSION = 24.05.1": true,
		"SwitchType = switch/hpe_slingshot\nSLURM_VERSION = 22.05.9": false, // it would refuse the option
		"SwitchType = (null)\nSLURM_VERSION = 24.05.1":               false,
	} {
		onlyProgram(t, "scontrol", config)
		if err := os.Symlink("scontrol", filepath.Join(os.Getenv("PATH"), "srun")); err != nil {
			t.Fatal(err)
		}
		if l, err := Detect(envOf(slurmBatch), "", 0, 0); err != nil || slices.Contains(l.Command(nil), "--network=no_vni") != want {
			t.Errorf("%q: %+v, %v", config, l, err)
		}
	}
}

func TestEachNodeNeedsOneDaemon(t *testing.T) {
	nodeFile := func(text string) string {
		path := filepath.Join(t.TempDir(), "nodes")
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for _, c := range []struct{ env, daemons, want string }{
		{"", "a a", ""},
		{hetJob, "b2 a b1", ""},
		{hetJob, "a", "no daemon runs on b1, b2"},
		{hetJob, "a b1 elsewhere", "no daemon runs on b2"},
		{hetJob, "a b1 b2 b2", "daemons number 4"},
		{"SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=2", "x x", "hosts 1"},
		{"SLURM_JOB_ID=1 SLURM_JOB_NODELIST=n[1-9]", "n1", "n6, 3 more"},
		{"PBS_NODEFILE=" + nodeFile("A.hsn.site\r\nA.hsn.site\r\nb.hsn.site\r\n"), "a b", ""},
		{"PBS_NODEFILE=" + nodeFile("a-ib\nb-ib\n"), "a b", ""},
		{"PBS_NODEFILE=" + nodeFile("a-ib\nb-ib\n"), "a a", "hosts 1"},
		{"PE_HOSTFILE=" + nodeFile("a 4 all.q@a\nb 4 all.q@b\n"), "a", "no daemon runs on b"},
	} {
		err := FindAllocation(envOf(c.env)).Check(strings.Fields(c.daemons), false)
		if (err == nil) != (c.want == "") || !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%s with daemons on %s: %v; want %q", c.env, c.daemons, err, c.want)
		}
	}
}

func TestDetect(t *testing.T) {
	for _, c := range []struct {
		env, program, output string
		cpus, nodes          int
		want                 string
	}{
		{slurmBatch, "srun", "", 0, 8, "--nodes=8 --ntasks=8 --ntasks-per-node=1 --whole --cpu-bind=none"},
		{slurmBatch + "SLURM_CPUS_PER_TASK=7", "srun", "", 4, 8, "-u SLURM_CPUS_PER_TASK srun --nodes"},
		{"SLURM_JOB_ID=1 SLURM_JOB_NODELIST=n[1-3]", "srun", "", 4, 3, "--ntasks-per-node=1 --cpus-per-task=4"},
		{pbsJob(t), "mpiexec", "mpiexec version 1.8.0 revision 1", 0, 3, "mpiexec -n 3 --ppn 1 --cpu-bind none --no-abort-on-failure --no-vni"},
		{pbsJob(t), "mpiexec", "mpiexec version 1.8.0 revision 1", 4, 3, "--cpu-bind depth --depth 4"},
		{pbsJob(t), "mpiexec", "HYDRA build details:", 0, 3, "mpiexec -n 3 -ppn 1 -bind-to none"},
		{pbsJob(t), "mpiexec", "mpiexec (OpenRTE) 4.1.4", 0, 3, "mpiexec -n 3 --map-by ppr:1:node --bind-to none --enable-recovery"},
		{pbsJob(t), "mpiexec", "Intel(R) MPI Library", 0, 3, "PLACEMENT=0 mpiexec -n 3 -ppn 1 DAEMON"},
		{pbsJob(t), "mpiexec", "Intel(R) MPI Library -disable-auto-cleanup", 0, 3, "-ppn 1 -disable-auto-cleanup DAEMON"},
		{pbsJob(t), "mpiexec", "mpiexec version 1.0.0 --ppn", 0, 3, "--no-abort-on-failure DAEMON"},
		{hetJob, "srun", "", 0, 3, "-u SLURM_CPUS_PER_TASK_HET_GROUP_1 srun --het-group=0 --nodes=1 --ntasks=1"},
		{hetJob, "srun", "", 0, 3, "--wait=0 : --het-group=1 --nodes=2 --ntasks=2"},
		{slurmBatch + "FLUX_URI=local:///x PALS_NODEID=0", "flux", "5", 0, 5, "env -u PALS_NODEID -u SLURM_NODEID flux exec -r 0-4"},
	} {
		onlyProgram(t, c.program, c.output)
		l, err := Detect(envOf(c.env), "", 0, c.cpus)
		if err != nil {
			t.Errorf("%s: %v", c.env, err)
		} else if got := strings.Join(l.Command([]string{"DAEMON"}), " "); !strings.Contains(got, c.want) || l.Nodes != c.nodes {
			t.Errorf("%s: %d nodes by %q; want %d by %q", c.env, l.Nodes, got, c.nodes, c.want)
		}
	}
	if l, err := Detect(envOf(""), "", 0, 0); l != nil || err != nil {
		t.Errorf("outside a scheduler: %+v, %v", l, err)
	}
}

func TestDetectRefuses(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	for _, c := range []struct {
		env, custom, want string
		code              int
	}{
		{slurmBatch, "", "srun is not on the PATH", exit.Unable},
		{slurmBatch + "SLURM_STEP_NUM_TASKS=64", "", "-- srun CMD", exit.Usage},
		{"PBS_JOBID=1 PBS_NODEFILE=/absent", "", "/absent", exit.Unable},
		{"", "mpiexec -n {nodes}", "--nodes", exit.Usage},
		{slurmBatch, "srun -c {cpus}", "--cpus", exit.Usage},
	} {
		if _, err := Detect(envOf(c.env), c.custom, 0, 0); exit.Code(err) != c.code || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s %s: %v; want status %d and %q", c.env, c.custom, err, c.code, c.want)
		}
	}
}

func TestUsersLauncherIsShellButTheDaemonsArgumentsAreNot(t *testing.T) {
	l, err := Detect(envOf(slurmBatch), ` A=b printf '<%s>' "two words" {nodes} {cpus}`+"\r\n", 0, 3)
	if err != nil {
		t.Fatal(err)
	}
	argv := l.Command([]string{"$(echo no) 'x", ""})
	out, err := exec.Command(argv[0], argv[1:]...).Output()
	if want := "<two words><8><3><$(echo no) 'x><>"; string(out) != want || err != nil {
		t.Errorf("got %q, %v; want %q", out, err, want)
	}
}
