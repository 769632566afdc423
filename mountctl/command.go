package mountctl

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/namespace"
	"github.com/lexfs/lexfs/internal/site"
)

// signalGrace bounds how long a signal is held back while the daemons record which files are open.
const signalGrace = 2 * time.Second

// prepareCommands sees to it that the commands of the job, and the tasks that they start, reach the mounts.
func (j *Job) prepareCommands(places []daemon.Placement) (err error) {
	p := &j.plan
	i := slices.IndexFunc(places, func(d daemon.Placement) bool { return d.NoHelper != "" })
	if i < 0 {
		return j.standInForSrun("")
	}
	here := func(d daemon.Placement) bool { return d.Host == site.Hostname() }
	elsewhere := slices.ContainsFunc(places, func(d daemon.Placement) bool { return !here(d) })
	cannot := fmt.Sprintf("cannot mount over %s on %s: %s", j.Mounts[i], places[i].Host, places[i].NoHelper)
	if slices.ContainsFunc(places, func(d daemon.Placement) bool { return d.NoHelper == "" }) {
		return exit.Errorf(exit.Unable, "%s; other nodes can, so add --namespace always to make them alike", cannot)
	}
	if err := j.standInForSrun(j.run); err != nil {
		return err
	}
	// Other schedulers start tasks from daemons of their own, outside the namespace.
	if j.launcher != nil && (elsewhere || j.launcher.Job != "") && (j.srun == nil || !site.ThroughSrun(os.Getenv)) {
		return exit.Errorf(exit.Unable, "%s; only under Slurm can ranks on a cluster enter a user namespace; %s", cannot, mounts.Alternative())
	}
	if elsewhere {
		j.env = site.MPIThroughSrun
	}
	p.Log.Info().Str("because", places[i].NoHelper).Msg("mounted in a user namespace, which only the command and its tasks enter")
	if !slices.ContainsFunc(places, here) {
		return nil
	}
	j.enter = namespace.Prefix(p.Binary, j.run)
	if j.srun == nil {
		return nil
	}
	n, err := namespace.Dial(j.run)
	if err != nil {
		return err
	}
	defer n.Close()
	return j.srun.Replace(n)
}

func (j *Job) standInForSrun(namespaceOf string) (err error) {
	if j.srun, err = command.NewSrunStandIn(j.plan.Binary, namespaceOf); j.srun != nil {
		j.undo = append(j.undo, j.srun.Remove)
	}
	return err
}

// Command prepares a command to run in the job, with env added to this program's environment.
func (j *Job) Command(args []string, env ...string) *exec.Cmd {
	if j.enter != nil {
		args = slices.Concat(j.enter, []string{cmp.Or(j.workDir, "/")}, args)
	}
	cmd := command.New(j.Dir, args, slices.Concat(j.env, env)...)
	if j.srun != nil {
		j.srun.Apply(cmd)
	}
	// An inherited directory would lie under the mount. Entered again by name, it lies in it.
	if j.workDir != "" && slices.ContainsFunc(j.Mounts, func(mount string) bool { return mounts.Within(mounts.Resolve(j.workDir), mounts.Resolve(mount)) }) {
		cmd.Dir = j.workDir
	}
	return cmd
}

// Run runs a command to its end and returns its status as a shell would. A signal makes the daemons sync,
// and goes on to the command: many codes answer it with a checkpoint. With Plan.FailFast the first
// failure ends the command, and the status is 1.
func (j *Job) Run(cmd *exec.Cmd) (status int, err error) {
	failed := make(chan struct{})
	if j.plan.FailFast {
		go func() {
			if j.daemons.AwaitFailure() {
				close(failed)
			}
		}()
	}
	status, err = command.Run(cmd, j.plan.Log, func() {
		j.signalled = true
		recorded := make(chan struct{})
		go func() {
			defer close(recorded)
			j.daemons.Signal()
		}()
		select {
		case <-recorded:
		case <-time.After(signalGrace):
		}
	}, failed)
	select {
	case <-failed:
		if status == exit.Data && err == nil {
			j.plan.Log.Error().Msg("ended the command at the first failure, as --fail-fast asks")
		}
	default:
	}
	j.succeeded = status == 0
	return status, err
}
