package mountctl

import (
	"os/exec"
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/mounts"
)

// signalGrace bounds how long a signal is held back while the daemons record which files are open.
const signalGrace = 2 * time.Second

// Command prepares a command to run in the job, with env added to this program's environment.
func (j *Job) Command(args []string, env ...string) *exec.Cmd {
	cmd := command.New(j.Dir, args, env...)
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
// and goes on to the command: many codes answer it with a checkpoint.
func (j *Job) Run(cmd *exec.Cmd) (status int, err error) {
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
	})
	j.succeeded = status == 0
	return status, err
}
