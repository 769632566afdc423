package site

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/exit"
)

// An Allocation is the nodes that a scheduler has given a job. Ranks on one that has no daemon would use the
// backing directory directly while the others go through lexfs, and would corrupt the files that they share.
type Allocation struct {
	Nodes int      // 0 outside a scheduler, or if it does not tell
	Hosts []string // nil if it does not name them
}

// FindAllocation reads the variables of a batch job.
func FindAllocation(getenv func(string) string) Allocation {
	env := environment(getenv)
	var hosts []string
	switch {
	case env.inFlux():
		size, _ := env.fluxNodes()
		return Allocation{Nodes: size}
	case env.inSlurm():
		nodes := 0
		for _, suffix := range env.slurmComponents() {
			named, _ := expandHosts(env.first("SLURM_JOB_NODELIST"+suffix, "SLURM_NODELIST"+suffix))
			hosts, nodes = append(hosts, named...), nodes+env.slurmNodes(suffix)
		}
		if len(hosts) != nodes {
			return Allocation{Nodes: nodes}
		}
	case env.has("LSB_MCPU_HOSTS"): // LSF: a host and its slots, and so on
		for pair := range slices.Chunk(strings.Fields(env.first("LSB_MCPU_HOSTS")), 2) {
			hosts = append(hosts, pair[0])
		}
	default:
		hosts, _ = readHosts(env.first("PBS_NODEFILE", "PE_HOSTFILE", "OAR_NODEFILE"))
	}
	hosts = distinct(hosts)
	return Allocation{len(hosts), hosts}
}

// Check refuses daemons that are not one to each node. They are given by their nodes' names. Daemons that
// reach each other over loopback only simulate nodes, and simulated is then true.
func (a Allocation) Check(daemons []string, simulated bool) error {
	if a.Nodes == 0 {
		return nil
	}
	// A node file may give full names, or those of another network.
	key := func(host string) string {
		if net.ParseIP(host) != nil {
			return host
		}
		return strings.ToLower(shortName(host))
	}
	served := map[string]bool{}
	for _, host := range daemons {
		served[key(host)] = true
	}
	bare := slices.DeleteFunc(slices.Clone(a.Hosts), func(host string) bool { return served[key(host)] })
	named := len(bare) < len(a.Hosts) // the scheduler and the machines use the same names
	hosts := len(distinct(daemons))
	if simulated && !named {
		hosts = len(daemons)
	}
	var found string
	switch {
	case named && len(bare) > 0:
		if len(bare) > 5 {
			bare = append(bare[:5], fmt.Sprintf("%d more", len(bare)-5))
		}
		found = "no daemon runs on " + strings.Join(bare, ", ")
	case hosts != a.Nodes || len(daemons) != a.Nodes:
		found = fmt.Sprintf("its daemons number %d and their hosts %d", len(daemons), hosts)
	default:
		return nil
	}
	return exit.Errorf(exit.Unable, "the scheduler's job has %d nodes, but %s; ranks without a mount would write to the backing directly. "+
		"Give a --launcher that starts one daemon on each node, or --nodes N if the command uses only the first N", a.Nodes, found)
}
