package process

import (
	"os"
	"slices"
	"strconv"
	"strings"
)

// A Launch is one start of a parallel program by srun, mpiexec or the like.
type Launch struct {
	Name  string // the same in all its ranks and in no other launch; empty if nothing names it
	Ranks int64  // 0 if unknown
}

// A launcher is known by the variables that it gives its ranks.
type launcher struct {
	sign  string   // set by this launcher alone
	names []string // together they name the launch
	sizes []string // the first that is set counts the ranks
}

const hydraSign = "MPI_LOCALNRANKS"

// launchers has those that run inside others first. The ranks of an mpirun under Slurm inherit the variables
// of the steps that started its helpers, which differ from node to node.
var launchers = []launcher{
	{"OMPI_COMM_WORLD_SIZE", []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}, []string{"OMPI_COMM_WORLD_SIZE"}},
	{hydraSign, nil, []string{"PMI_SIZE"}},
	{"PALS_APID", []string{"PALS_APID"}, []string{"PMI_SIZE"}},
	{"FLUX_JOB_ID", []string{"FLUX_JOB_ID"}, []string{"FLUX_JOB_SIZE"}},
	{"SLURM_STEP_ID", []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}, []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}},
	{"PMIX_NAMESPACE", []string{"PMIX_NAMESPACE"}, []string{"PMI_SIZE"}},
}

func (l launcher) name(env map[string]string) string {
	var words []string
	for _, key := range l.names {
		if env[key] != "" {
			words = append(words, key+"="+env[key])
		}
	}
	return strings.Join(words, " ")
}

// findLaunch reads a rank's environment. A launch that the daemon is itself part of surrounds the whole job,
// and says nothing about what was started within it.
func findLaunch(env, daemon map[string]string, hydraAddress func() string) (found Launch) {
	for _, l := range launchers {
		name := l.name(env)
		if env[l.sign] == "" || name != "" && name == l.name(daemon) {
			continue
		}
		if found.Name = name; l.sign == hydraSign {
			found.Name = hydraAddress()
		}
		for _, key := range l.sizes {
			if n, err := strconv.ParseInt(env[key], 10, 64); err == nil && n > 0 {
				found.Ranks = n
				break
			}
		}
		break
	}
	return found
}

// environment returns the launchers' variables that a process or thread was started with.
func environment(id int) map[string]string {
	text, _ := os.ReadFile(procPath(id, "environ")) // a program that may not be inspected has no launch
	env := map[string]string{}
	for entry := range strings.SplitSeq(string(text), "\x00") {
		key, value, _ := strings.Cut(entry, "=")
		if slices.ContainsFunc(launchers, func(l launcher) bool {
			return slices.Contains(l.names, key) || slices.Contains(l.sizes, key) || l.sign == key
		}) {
			env[key] = strings.Clone(value)
		}
	}
	return env
}

// hydraAddress names a launch of MPICH's mpiexec, which sets no variable for it, by the address at which its
// proxies on all nodes reach it.
func hydraAddress(ancestors []ID) string {
	for _, id := range ancestors {
		args := arguments(id.Pid)
		if i := slices.Index(args, "--control-port"); i > 0 && i+1 < len(args) && strings.HasSuffix(args[0], "hydra_pmi_proxy") {
			return "mpiexec at " + args[i+1]
		}
	}
	return ""
}
