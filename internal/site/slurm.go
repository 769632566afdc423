package site

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/exit"
)

// slurmTaskShape is what sbatch exports of the application's tasks. srun would
// apply it to the daemons, or refuse it beside their options.
var slurmTaskShape = []string{
	"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_GPU",
	"SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_NTASKS_PER_TRES", "SLURM_NTASKS_PER_SOCKET",
	"SLURM_NTASKS_PER_CORE", "SLURM_DISTRIBUTION", "SLURM_HOSTFILE", "SLURM_HINT", "SLURM_EXACT",
	"SLURM_EXCLUSIVE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_LABELIO",
}

func (e environment) inSlurm() bool { return e.has("SLURM_JOB_ID", "SLURM_JOBID") }

// slurmComponents returns the suffix of each component's variables. Only a heterogeneous job has several.
func (e environment) slurmComponents() (suffixes []string) {
	size := number(e.first("SLURM_HET_SIZE"), 1)
	if size < 2 {
		return []string{""}
	}
	for group := range min(size, maxHosts) {
		suffixes = append(suffixes, fmt.Sprintf("_HET_GROUP_%d", group))
	}
	return suffixes
}

func (e environment) slurmNodes(suffix string) int {
	if n := number(e.first("SLURM_JOB_NUM_NODES"+suffix, "SLURM_NNODES"+suffix), 0); n > 0 {
		return n
	}
	hosts, _ := expandHosts(e.first("SLURM_JOB_NODELIST"+suffix, "SLURM_NODELIST"+suffix))
	return len(hosts)
}

// slurm starts one step over the first l.Nodes nodes, or all. By itself srun would use only the first
// component of a heterogeneous job.
func (l *Launcher) slurm(env environment, cpus int) error {
	l.Name = "Slurm"
	if number(env.first("SLURM_STEP_NUM_TASKS"), 0) > 1 {
		return exit.Errorf(exit.Usage, "lexfs was started by srun, once per task: write `lexfs run BACKING -- srun CMD` instead")
	}
	if err := l.need("srun"); err != nil {
		return err
	}
	options := []string{"--ntasks-per-node=1", "--whole", "--cpu-bind=none", "--overlap", "--job-name=lexfs", "--mem=0", "--mpi=none", "--export=ALL",
		// The other daemons must outlive a failed one, to store what they hold.
		"--kill-on-bad-exit=0", "--no-kill", "--wait=0"}
	if cpus > 0 {
		options[1] = fmt.Sprintf("--cpus-per-task=%d", cpus)
	}
	// On Slingshot a step with a network id reserves NIC resources for each of its CPUs, and the daemons' step
	// would leave none for the application's.
	if config, _ := SlurmConfig(); strings.Contains(config["SwitchType"], "hpe_slingshot") && !config.Before(23, 2) {
		options = append(options, "--network=no_vni")
	}

	wanted, components := l.Nodes, env.slurmComponents()
	l.prefix, l.Nodes = []string{"srun"}, 0
	for group, suffix := range components {
		has := env.slurmNodes(suffix)
		nodes := has
		if left := wanted - l.Nodes; wanted > 0 && (left < has || group == len(components)-1) {
			nodes = left
		}
		if nodes == 0 {
			return exit.Errorf(exit.Unable, "Slurm job %s has neither SLURM_JOB_NUM_NODES%s nor SLURM_JOB_NODELIST%[2]s: give --nodes", l.Job, suffix)
		}
		if group > 0 {
			l.prefix = append(l.prefix, ":")
		}
		if suffix != "" {
			l.prefix = append(l.prefix, fmt.Sprintf("--het-group=%d", group))
		}
		l.prefix = slices.Concat(l.prefix, []string{fmt.Sprintf("--nodes=%d", nodes), fmt.Sprintf("--ntasks=%d", nodes)}, options)
		if nodes < has { // left to itself, Slurm would give each step other nodes
			l.prefix = append(l.prefix, "--relative=0")
		}
		if l.Nodes += nodes; l.Nodes == wanted {
			break
		}
	}
	return nil
}

// SlurmSettings are the settings of a Slurm cluster, by name.
type SlurmSettings map[string]string

// SlurmConfig asks the controller. It returns nil where Slurm is not set up.
func SlurmConfig() (SlurmSettings, error) {
	if !hasSlurm() {
		return nil, nil
	}
	text, err := ask("scontrol", "show", "config")
	return ParseSlurmConfig(text), err
}

// ParseSlurmConfig reads the output of scontrol show config.
func ParseSlurmConfig(text string) SlurmSettings {
	settings := SlurmSettings{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(line, "="); ok {
			settings[strings.TrimSpace(name)] = strings.TrimSpace(value)
		}
	}
	return settings
}

// Before reports whether Slurm is known to be older than the release of that year and month.
func (s SlurmSettings) Before(year, month int) bool {
	var y, m int
	_, err := fmt.Sscanf(s["SLURM_VERSION"], "%d.%d", &y, &m)
	return err == nil && y*100+m < year*100+month
}

// hasSlurm leaves out a distribution's Slurm that was never set up, whose
// commands would search the DNS for a controller.
func hasSlurm() bool {
	path, err := exec.LookPath("scontrol")
	if err != nil {
		return false
	}
	packaged := slices.Contains([]string{"/usr/bin", "/bin"}, filepath.Dir(path))
	return !packaged || os.Getenv("SLURM_CONF") != "" || os.Getenv("SLURM_CONF_SERVER") != "" ||
		slices.ContainsFunc([]string{"/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/etc"}, func(dir string) bool {
			_, err := os.Stat(filepath.Join(dir, "slurm.conf"))
			return err == nil
		})
}

// ThroughSrun reports whether this is a Slurm job of which srun starts the tasks.
func ThroughSrun(getenv func(string) string) bool {
	env := environment(getenv)
	return env.inSlurm() && !env.inFlux()
}

// MPIThroughSrun are the variables that make MPI's launchers reach other nodes through srun, and never ssh.
var MPIThroughSrun = []string{"OMPI_MCA_plm=slurm", "PRTE_MCA_plm=slurm", "HYDRA_LAUNCHER=slurm", "I_MPI_HYDRA_BOOTSTRAP=slurm"}
