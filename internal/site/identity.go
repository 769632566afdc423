// Package site learns what lexfs needs from the machine and its scheduler: who
// a daemon is, how to start one on every node, which link is fastest, how much
// memory there is, and how to keep systemd informed.
package site

import (
	"cmp"
	"os"
	"strconv"
	"strings"
)

// Identity is a daemon's place in its job, as its launcher tells it.
type Identity struct {
	Job    string // never empty, and safe in a file name
	Node   int    // -1 if the launcher's value is not a number
	Nodes  int    // 0 if the launcher does not tell
	Source string // the launcher's name
}

// Identify reads the environment that a launcher gives its tasks, and reports
// whether there is one. With a daemon per node, a rank is a node's index.
//
// Launchers nest, and the outer one's variables then describe the batch script
// or a proxy, so the innermost is asked first.
func Identify(getenv func(string) string) (Identity, bool) {
	env := environment(getenv)
	var source, job, node, nodes string
	switch {
	case env.has("OMPI_COMM_WORLD_RANK"):
		source, job = "Open MPI", env.first("OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE")
		node, nodes = env.first("OMPI_COMM_WORLD_RANK"), env.first("OMPI_COMM_WORLD_SIZE")
	case env.has("PALS_NODEID", "PALS_RANKID"):
		// Slurm and Flux set these too on Cray systems.
		source, job = "PALS", env.first("PALS_APID")
		node = env.first("PALS_NODEID", "PALS_RANKID")
		nodes = cmp.Or(env.pbsNodes(), env.first("FLUX_JOB_NNODES", "SLURM_STEP_NUM_NODES", "PMI_SIZE"))
	case env.has("FLUX_TASK_RANK") && !env.has("MPI_LOCALRANKID"):
		source = "Flux"
		node, nodes = env.first("FLUX_TASK_RANK"), env.first("FLUX_JOB_SIZE", "FLUX_JOB_NNODES")
	case env.has("PMI_RANK", "PMI_ID") && !env.slurmSetPMI():
		source = "Hydra"
		node, nodes = env.first("PMI_RANK", "PMI_ID"), env.first("PMI_SIZE")
	case env.has("SLURM_NODEID"):
		source, node = "Slurm", env.first("SLURM_NODEID")
		nodes = env.first("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES", "SLURM_NNODES")
	case env.has("PBS_NODENUM"):
		source, node, nodes = "PBS", env.first("PBS_NODENUM"), env.pbsNodes()
	default:
		return Identity{}, false
	}
	return Identity{
		Job:    jobName(cmp.Or(env.schedulerJob(), job, strings.ToLower(source))),
		Node:   number(node, -1),
		Nodes:  number(nodes, 0),
		Source: source,
	}, true
}

type environment func(string) string

// first is the value of the first of these variables that has one.
func (e environment) first(names ...string) string {
	for _, name := range names {
		if value := strings.TrimSpace(e(name)); value != "" {
			return value
		}
	}
	return ""
}

func (e environment) has(names ...string) bool { return e.first(names...) != "" }

func (e environment) schedulerJob() string {
	return e.first("FLUX_ENCLOSING_ID", "FLUX_JOB_ID", "SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID")
}

// slurmSetPMI tells srun --mpi=pmi2, where SLURM_NODEID is the better answer,
// from Hydra inside a Slurm job.
func (e environment) slurmSetPMI() bool {
	return !e.has("MPI_LOCALRANKID") && e.has("SLURM_STEP_NUM_NODES") &&
		e.first("PMI_RANK") == e.first("SLURM_PROCID") && e.first("PMI_SIZE") == e.first("SLURM_NTASKS")
}

// pbsNodes is empty where the node file cannot be read: PBS may write it on
// the first node only.
func (e environment) pbsNodes() string {
	hosts, err := readHosts(e.first("PBS_NODEFILE"))
	if err != nil {
		return ""
	}
	return strconv.Itoa(len(hosts))
}

func number(text string, otherwise int) int {
	n, err := strconv.Atoi(text)
	if err != nil || n < 0 {
		return otherwise
	}
	return n
}

// jobName makes a scheduler's id, such as ƒ2Ld8 or 17[3].pbs, fit a file name.
func jobName(id string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == 'ƒ': // Flux's own ASCII spelling
			return 'f'
		case r >= '0' && r <= '9', r >= 'a' && r <= 'z', r >= 'A' && r <= 'Z', r == '.', r == '_':
			return r
		}
		return '-'
	}, id)
}

// Hostname names this machine in messages. It is empty if the kernel does not tell.
func Hostname() string {
	name, _ := os.Hostname()
	return name
}

// NodeName is the scheduler's name for this machine, which under Slurm need not be its host name.
func NodeName() string { return cmp.Or(os.Getenv("SLURMD_NODENAME"), Hostname()) }

// MountTable is the same for two processes only if they see the same mounts. Containers and cloned machines
// may share a host name.
func MountTable() string {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/mnt")
	return Hostname() + " " + strings.TrimSpace(string(boot)) + " " + namespace
}
