package main

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/preload"
	"github.com/lexfs/lexfs/mountctl"
)

// maxLocalNodes keeps a slip of the finger from starting thousands of processes.
const maxLocalNodes = 1024

// jobFlags are those of the commands that start a whole job.
type jobFlags struct {
	daemonFlags
	mountpoint, launcher string
	localNodes, cpus     int
	mpi                  bool
	mpicc                string
	fallback             string
	namespace            string
	failFast             bool
	log                  zerolog.Logger
}

func (f *jobFlags) add(cmd *cobra.Command) {
	f.daemonFlags.add(cmd)
	f.fallback = "none"
	s := cmd.Flags()
	s.StringVar(&f.mountpoint, "mountpoint", "", "mount at `DIR` instead of over BACKING; {node} stands for the node's index")
	s.Var((*count)(&f.localNodes), "local-nodes", "simulate N nodes on this machine, mounted at $LEXFS_DIR/0 and so on")
	s.BoolVar(&f.mpi, "mpi", false, "preload the MPI-IO interposer into the command's ranks")
	s.StringVar(&f.mpicc, "mpicc", "", "the compiler `CC` that builds the interposer (default: $MPICC, mpicc, or Cray's cc)")
	s.StringVar(&f.launcher, "launcher", "", "the `CMD` that starts one daemon on each node (default: the scheduler's)")
	s.Var((*count)(&f.cpus), "cpus", "the cores that each daemon may use (default: all of the job's)")
	s.Var(oneOf(&f.fallback, "none", "direct"), "fallback", "with direct, run the command without lexfs if mounting fails")
}

// addNamespace is for the commands that reach the mounts only through the commands that they start.
func (f *jobFlags) addNamespace(cmd *cobra.Command) {
	f.namespace = "auto"
	cmd.Flags().Var(oneOf(&f.namespace, "auto", "always", "never"), "namespace", "when to mount in a user namespace; with auto, where fusermount3 cannot mount")
}

// plan checks the flags, so that a mistake is reported once and not by every daemon.
func (f *jobFlags) plan(cmd *cobra.Command, backing string) (mountctl.Plan, *rules.Rules, error) {
	c, err := f.daemon(cmd)
	f.log = c.Log
	p := mountctl.Plan{
		Backing: backing, Mountpoint: f.mountpoint, State: c.State, Job: c.Job,
		LocalNodes: f.localNodes, Launcher: f.launcher, Nodes: c.Nodes, CPUs: f.cpus,
		PeerTimeout: c.PeerTimeout, JoinTimeout: c.JoinTimeout, Namespace: f.namespace, FailFast: f.failFast,
		Stderr: cmd.ErrOrStderr(), Log: c.Log,
	}
	switch {
	case err != nil:
		return p, nil, err
	case cmd.Flags().Changed("local-nodes") && (f.localNodes < 1 || f.localNodes > maxLocalNodes):
		return p, nil, exit.Errorf(exit.Usage, "--local-nodes takes 1 to %d, not %d", maxLocalNodes, f.localNodes)
	case f.fallback == "direct" && c.Rules != nil && len(c.Rules.Arrays) > 0:
		return p, nil, exit.Errorf(exit.Usage,
			"--fallback direct cannot go with rules that define an array: without lexfs, each block would land as a file of its own")
	}
	if p.Binary, err = os.Executable(); err != nil {
		return p, nil, exit.Errorf(exit.Unable, "%w", err)
	}
	c.Job, c.Nodes = cmp.Or(c.Job, "unnamed"), max(c.Nodes, f.localNodes, 1)
	if err := c.Check(); err != nil {
		return p, nil, err
	}
	if f.rulesFile != "" {
		f.rulesFile = mounts.Absolute(f.rulesFile) // launchers may start elsewhere
		if real, err := filepath.EvalSymlinks(f.rulesFile); err == nil {
			f.rulesFile = real // /dev/stdin is another file in each process
		}
		if info, err := os.Stat(f.rulesFile); err != nil || !info.Mode().IsRegular() {
			return p, nil, exit.Errorf(exit.Usage, "--rules %s: every daemon reads the rules, so save them in a file that all nodes see", f.rulesFile)
		}
	}
	if c.Spill != "" && !strings.HasPrefix(c.Spill, "$") {
		f.config.Spill = mounts.Absolute(c.Spill)
	}
	pass := func(flag *pflag.Flag) {
		if flag.Changed && !slices.Contains([]string{"job", "nodes", "state", "peer-timeout", "join-timeout"}, flag.Name) {
			p.Flags = append(p.Flags, "--"+flag.Name+"="+flag.Value.String())
		}
	}
	f.set.VisitAll(pass)
	pass(cmd.Flag("log-level"))
	return p, c.Rules, nil
}

// mpiEnv returns what --mpi adds to the command's environment.
func (f *jobFlags) mpiEnv(ctx context.Context) ([]string, error) {
	if !f.mpi {
		return nil, nil
	}
	library, err := preload.Build(ctx, f.mpicc)
	if err != nil {
		return nil, err
	}
	if preload.NodeLocal(library) {
		f.log.Warn().Str("library", library).Msg(preload.NodeLocalWarning)
	}
	env := os.Environ()
	return slices.DeleteFunc(preload.Environ(slices.Clone(env), library), func(entry string) bool { return slices.Contains(env, entry) }), nil
}
