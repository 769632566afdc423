package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/lexfs/lexfs/internal/site"
)

func (e *exam) scheduler(context.Context) {
	if e.LocalNodes > 0 {
		e.ok("%d nodes will be simulated on this machine", e.LocalNodes)
		return
	}
	var err error
	switch e.launcher, err = site.Detect(os.Getenv, e.Launcher, e.Nodes, e.CPUs); {
	case err != nil:
		e.noLauncher = true
		e.warn(err.Error(), "Only this node is checked. Put that right, and run lexfs doctor as a line of the batch script")
	case e.launcher == nil:
		e.ok("no scheduler's job here, so lexfs run will use this machine. On a cluster, run lexfs doctor inside a job")
	case e.launcher.Nodes == 0:
		e.ok("daemons will be started by %s", e.launcher.Name)
	default:
		e.ok("%s will start %d daemons", e.launcher.Name, e.launcher.Nodes)
	}
}

var allowsOther = regexp.MustCompile(`(?m)^\s*user_allow_other`)

func (e *exam) slurm(context.Context) {
	config, err := site.SlurmConfig()
	if config == nil {
		return
	}
	if err != nil {
		e.warn("scontrol show config failed: "+err.Error(), "Run it yourself; jobs that use --comment=lexfs: need Alloc among its PrologFlags")
		return
	}
	_, err = os.Stat("/etc/lexfs/lexfs.env")
	e.judgeSlurm(config, err == nil, allowsOther.MatchString(contents("/etc/fuse.conf")))
}

// judgeSlurm allows for a site that installed the package, and may call lexfs's prolog from its own.
func (e *exam) judgeSlurm(config site.SlurmSettings, installed, allowRoot bool) {
	if config.Before(20, 11) {
		e.warn("Slurm "+config["SLURM_VERSION"]+" has no srun --overlap",
			"Give --launcher 'srun -N {nodes} -n {nodes} --ntasks-per-node=1 --mem=0 --kill-on-bad-exit=0 --no-kill --wait=0'")
	}
	prolog := config["Prolog"] + config["Prolog[0]"] + config["Prolog[1]"]
	inUse := strings.Contains(prolog, "lexfs") || installed && prolog != "" && prolog != "(null)"
	switch alloc := strings.Contains(strings.ToLower(config["PrologFlags"]), "alloc"); {
	case alloc:
		e.ok("PrologFlags=Alloc is set, as --comment=lexfs: needs")
	case inUse:
		e.warn("PrologFlags lacks Alloc, so with --comment=lexfs: the first node waits in vain for the others",
			"Ask the administrators to set PrologFlags=Alloc in slurm.conf. lexfs run needs no prolog")
	default:
		e.ok("PrologFlags=Alloc is not set, which only --comment=lexfs: needs; use lexfs run")
	}
	if inUse && !allowRoot {
		e.warn("Slurm cannot start tasks or open their output inside the prolog's mount",
			"Ask the administrators to add user_allow_other to /etc/fuse.conf, or use lexfs run")
	}
	// Slurm 25.11 renamed the setting.
	if plugin := cmp.Or(config["NamespaceType"], config["JobContainerType"]); inUse && (strings.HasSuffix(plugin, "tmpfs") || strings.HasSuffix(plugin, "linux")) {
		e.warn(plugin+" may hide the prolog's mount from the job",
			"Ask the administrators for Shared=true in that plugin's configuration, or use lexfs run")
	}
	var grace int
	if _, err := fmt.Sscanf(config["KillWait"], "%d", &grace); err == nil && grace < 30 {
		e.warn(fmt.Sprintf("KillWait leaves daemons %d s to store their data at the time limit", grace),
			"Have the application stop earlier, with sbatch --signal=USR1@120")
	}
}
