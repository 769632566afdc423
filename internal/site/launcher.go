package site

import (
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/exit"
)

// Launcher starts one daemon on each node of an allocation.
type Launcher struct {
	Name  string // for messages
	Job   string // the allocation's id, safe in a file name; empty if there is none
	Nodes int    // 0 if only the user's command knows: the daemons then learn it from that

	prefix []string
}

// Command is the command line that runs daemon once on every node. Each daemon
// finds its index with Identify.
func (l *Launcher) Command(daemon []string) []string { return slices.Concat(l.prefix, daemon) }

// Detect picks the launcher: custom if the user gave one, else that of the
// scheduler whose allocation this is. Outside a scheduler it returns nil. With
// nodes or cpus at 0, daemons go on all nodes and may use all of the job's cores.
func Detect(getenv func(string) string, custom string, nodes, cpus int) (*Launcher, error) {
	env := environment(getenv)
	l := &Launcher{Job: jobName(env.schedulerJob()), Nodes: nodes}
	hidden := inheritedRanks
	var err error
	switch {
	case strings.TrimSpace(custom) != "":
		err = l.custom(env, custom, cpus)
	case env.has("FLUX_URI", "FLUX_ENCLOSING_ID", "FLUX_JOB_ID"): // first, as Flux runs inside Slurm jobs
		err = l.flux(env)
	case env.has("SLURM_JOB_ID", "SLURM_JOBID"):
		hidden = slices.Concat(hidden, slurmTaskShape)
		err = l.slurm(env, cpus)
	case env.has("PBS_JOBID", "PBS_NODEFILE"):
		err = l.pbs(env, cpus)
	default:
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	l.prefix = append(env.without(hidden), l.prefix...)
	return l, nil
}

// inheritedRanks are left by whatever launched the batch script itself. Passed
// on, they would give every daemon the same index.
var inheritedRanks = []string{
	"OMPI_COMM_WORLD_RANK", "PALS_NODEID", "PALS_RANKID", "FLUX_TASK_RANK", "MPI_LOCALRANKID", "PMI_RANK", "PMI_ID", "SLURM_NODEID",
}

// custom leaves the user's command to the shell, for its quoting. The daemon's
// own arguments are never parsed.
func (l *Launcher) custom(env environment, command string, cpus int) error {
	l.Name = strings.Fields(command)[0]
	if strings.Contains(command, "{nodes}") && l.Nodes == 0 {
		l.Nodes = cmp.Or(env.slurmNodes(), number(env.pbsNodes(), 0), number(env.first("FLUX_JOB_NNODES"), 0))
		if l.Nodes == 0 {
			return exit.Errorf(exit.Usage, "--launcher has {nodes}, but no scheduler says how many there are: give --nodes")
		}
	}
	if strings.Contains(command, "{cpus}") && cpus == 0 {
		return exit.Errorf(exit.Usage, "--launcher has {cpus}: give --cpus too")
	}
	command = strings.NewReplacer("{nodes}", strconv.Itoa(l.Nodes), "{cpus}", strconv.Itoa(cpus)).Replace(command)
	l.prefix = []string{"/bin/sh", "-c", "exec env " + strings.TrimSpace(command) + ` "$@"`, "--launcher"}
	return nil
}

func (e environment) slurmNodes() int {
	if n := number(e.first("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), 0); n > 0 {
		return n
	}
	hosts, _ := expandHosts(e.first("SLURM_JOB_NODELIST", "SLURM_NODELIST"))
	return len(hosts)
}

// slurmTaskShape is what sbatch exports of the application's tasks. srun would
// apply it to the daemons, or refuse it beside their options.
var slurmTaskShape = []string{
	"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_GPU",
	"SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_NTASKS_PER_SOCKET",
	"SLURM_NTASKS_PER_CORE", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_HINT", "SLURM_EXACT",
	"SLURM_EXCLUSIVE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_LABELIO",
}

func (l *Launcher) slurm(env environment, cpus int) error {
	l.Name = "Slurm"
	if number(env.first("SLURM_STEP_NUM_TASKS"), 0) > 1 {
		return exit.Errorf(exit.Usage, "lexfs was started by srun, once per task: write `lexfs run BACKING -- srun CMD` instead")
	}
	if l.Nodes = cmp.Or(l.Nodes, env.slurmNodes()); l.Nodes == 0 {
		return exit.Errorf(exit.Unable, "Slurm job %s has neither SLURM_JOB_NUM_NODES nor SLURM_JOB_NODELIST: give --nodes", l.Job)
	}
	cores := "--whole"
	if cpus > 0 {
		cores = fmt.Sprintf("--cpus-per-task=%d", cpus)
	}
	l.prefix = []string{"srun", "--overlap", "--job-name=lexfs",
		fmt.Sprintf("--nodes=%d", l.Nodes), fmt.Sprintf("--ntasks=%d", l.Nodes), "--ntasks-per-node=1",
		cores, "--cpu-bind=none", "--mem=0", "--mpi=none", "--export=ALL",
		// The other daemons must outlive a failed one, to store what they hold.
		"--kill-on-bad-exit=0", "--no-kill", "--wait=0"}
	if l.Nodes < env.slurmNodes() { // left to itself, Slurm would give each step other nodes
		l.prefix = append(l.prefix, "--relative=0")
	}
	return l.need("srun")
}

func (l *Launcher) pbs(env environment, cpus int) error {
	l.Name = "PBS"
	nodeFile := env.first("PBS_NODEFILE")
	if l.Nodes == 0 {
		var err error
		if l.Nodes, err = countHosts(nodeFile); err != nil {
			return exit.Errorf(exit.Unable, "cannot count the nodes in $PBS_NODEFILE (%v): give --nodes", err)
		}
	}
	if err := l.need("mpiexec"); err != nil {
		return err
	}
	l.prefix = []string{"mpiexec", "-n", strconv.Itoa(l.Nodes)}
	path, _ := exec.LookPath("mpiexec")
	banner, _ := ask("mpiexec", "--version")
	var options []string
	switch banner = strings.ToLower(banner); {
	case strings.Contains(banner, "open mpi"), strings.Contains(banner, "openrte"):
		options = []string{"--map-by", "ppr:1:node", "--bind-to", "none"}
		if nodeFile != "" { // for builds without PBS support
			options = append(options, "--hostfile", nodeFile)
		}
	case strings.Contains(banner, "hydra"):
		options = []string{"-ppn", "1", "-bind-to", "none", "-disable-auto-cleanup"}
	case strings.Contains(path+banner, "pals"), strings.HasPrefix(banner, "mpiexec version"):
		options = []string{"--ppn", "1", "--cpu-bind", "none"}
		if cpus > 0 {
			options = []string{"--ppn", "1", "--cpu-bind", "depth", "--depth", strconv.Itoa(cpus)}
		}
	default:
		options = []string{"-ppn", "1"}
	}
	l.prefix = append(l.prefix, options...)
	return nil
}

// flux uses flux exec, which takes no cores away from the application as
// flux run would. It gives its tasks no rank, so each asks its broker.
func (l *Launcher) flux(env environment) error {
	l.Name = "Flux"
	if err := l.need("flux"); err != nil {
		return err
	}
	if l.Nodes == 0 {
		size, err := ask("flux", "getattr", "size")
		if l.Nodes = number(size, number(env.first("FLUX_JOB_NNODES"), 0)); l.Nodes == 0 {
			return exit.Errorf(exit.Unable, "`flux getattr size` gave no node count (%q, %v): give --nodes", size, err)
		}
	}
	l.prefix = []string{"flux", "exec", "-r", fmt.Sprintf("0-%d", l.Nodes-1), "/bin/sh", "-c",
		fmt.Sprintf(`export FLUX_TASK_RANK="${FLUX_TASK_RANK:-$(flux getattr rank)}" FLUX_JOB_SIZE=%d; exec "$@"`, l.Nodes), "lexfs"}
	return nil
}

// without starts a command line that hides those of names that are set.
func (e environment) without(names []string) []string {
	command := []string{"env"}
	for _, name := range names {
		if e.has(name) {
			command = append(command, "-u", name)
		}
	}
	if len(command) == 1 {
		return nil
	}
	return command
}

func (l *Launcher) need(program string) error {
	if _, err := exec.LookPath(program); err != nil {
		return exit.Errorf(exit.Unable, "this is a %s job, but %s is not on the PATH: load its module, or give --launcher", l.Name, program)
	}
	return nil
}

// ask runs a launcher's query and returns what it printed.
func ask(program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	return strings.TrimSpace(string(out)), err
}
