package site

import (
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
	case env.inFlux(): // first, as Flux runs inside Slurm jobs
		err = l.flux(env)
	case env.inSlurm():
		hidden = slices.Concat(hidden, slurmTaskShape)
		for _, suffix := range env.slurmComponents() {
			for _, name := range slurmTaskShape {
				if suffix != "" {
					hidden = append(hidden, name+suffix)
				}
			}
		}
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

// ownPlacement makes Intel's mpiexec obey -ppn. It would otherwise fill the first node's slots first.
const ownPlacement = "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT=0"

// custom leaves the user's command to the shell, for its quoting. The daemon's
// own arguments are never parsed.
func (l *Launcher) custom(env environment, command string, cpus int) error {
	l.Name = strings.Fields(command)[0]
	if strings.Contains(command, "{nodes}") && l.Nodes == 0 {
		l.Nodes = FindAllocation(env).Nodes
		if l.Nodes == 0 {
			return exit.Errorf(exit.Usage, "--launcher has {nodes}, but no scheduler says how many there are: give --nodes")
		}
	}
	if strings.Contains(command, "{cpus}") && cpus == 0 {
		return exit.Errorf(exit.Usage, "--launcher has {cpus}: give --cpus too")
	}
	command = strings.NewReplacer("{nodes}", strconv.Itoa(l.Nodes), "{cpus}", strconv.Itoa(cpus)).Replace(command)
	l.prefix = []string{"/bin/sh", "-c", "exec env " + ownPlacement + " " + strings.TrimSpace(command) + ` "$@"`, "--launcher"}
	return nil
}

func (l *Launcher) pbs(env environment, cpus int) error {
	l.Name = "PBS"
	nodeFile := env.first("PBS_NODEFILE")
	if l.Nodes == 0 {
		hosts, err := readHosts(nodeFile)
		if l.Nodes = len(hosts); err != nil {
			return exit.Errorf(exit.Unable, "cannot count the nodes in $PBS_NODEFILE (%v): give --nodes", err)
		}
	}
	if err := l.need("mpiexec"); err != nil {
		return err
	}
	// Each launcher is told to let the other daemons outlive a failed one, so that they store what they hold.
	l.prefix = []string{"env", ownPlacement, "mpiexec", "-n", strconv.Itoa(l.Nodes)}
	path, _ := exec.LookPath("mpiexec")
	banner, _ := ask("mpiexec", "--version")
	var options []string
	switch banner = strings.ToLower(banner); {
	case strings.Contains(banner, "open mpi"), strings.Contains(banner, "openrte"):
		options = []string{"--map-by", "ppr:1:node", "--bind-to", "none", "--enable-recovery"}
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
		options = append(options, "--no-abort-on-failure")
		// Daemons need no Slingshot network id. Old versions have neither the ids nor the option.
		if help, _ := ask("mpiexec", "--help"); !strings.Contains(help, "--ppn") || strings.Contains(help, "-vni") {
			options = append(options, "--no-vni")
		}
	default: // Intel's among others, whose versions differ in their options
		options = []string{"-ppn", "1"}
		if help, _ := ask("mpiexec", "-help"); strings.Contains(help, "-disable-auto-cleanup") {
			options = append(options, "-disable-auto-cleanup")
		}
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
		var err error
		if l.Nodes, err = env.fluxNodes(); l.Nodes == 0 {
			return exit.Errorf(exit.Unable, "`flux getattr size` gave no node count (%v): give --nodes", err)
		}
	}
	l.prefix = []string{"flux", "exec", "-r", fmt.Sprintf("0-%d", l.Nodes-1), "/bin/sh", "-c",
		fmt.Sprintf(`export FLUX_TASK_RANK="${FLUX_TASK_RANK:-$(flux getattr rank)}" FLUX_JOB_SIZE=%d; exec "$@"`, l.Nodes), "lexfs"}
	return nil
}

func (e environment) inFlux() bool { return e.has("FLUX_URI", "FLUX_ENCLOSING_ID", "FLUX_JOB_ID") }

func (e environment) fluxNodes() (int, error) {
	size, err := ask("flux", "getattr", "size")
	return number(size, number(e.first("FLUX_JOB_NNODES"), 0)), err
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
