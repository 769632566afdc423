package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/internal/site"
)

func init() { commands = append(commands, newMount) }

func newMount() *cobra.Command {
	var f daemonFlags
	var nodelist string
	cmd := &cobra.Command{
		Use:   "mount BACKING MOUNTPOINT",
		Short: "Run one node's daemon, in the foreground",
		Long: `Runs one node's daemon. The daemons of a job may start in any order, and find each other through
BACKING. The mount appears when all have joined. MOUNTPOINT may be BACKING itself.

The daemon leaves on "lexfs unmount" or SIGTERM, serves its peers until they have left too, and exits 0
only if everything that the job wrote is stored. Each flag is also a variable: --memory is LEXFS_MEMORY.`,
		Example: `  lexfs mount /scratch/run /tmp/run &
  lexfs mount /scratch/run /tmp/run --job 42 --node 0 --nodes 2 &`,
		Args: arguments("BACKING", "MOUNTPOINT"),
		RunE: func(cmd *cobra.Command, args []string) error {
			c, err := f.daemon(cmd)
			if err != nil {
				return err
			}
			c.Backing, c.Mountpoint = args[0], args[1]
			if err := identify(&c, cmd.Flags().Changed, nodelist); err != nil {
				return err
			}
			c.BatchLog = batchLog(cmd)
			d, err := daemon.New(c)
			if err != nil {
				return err
			}
			if f.metrics != "" {
				stop, err := report.ServeMetrics(strings.ReplaceAll(f.metrics, "{node}", strconv.Itoa(c.Node)), f.pprof, d.Status)
				if err != nil {
					return err
				}
				defer stop()
			}
			if err = d.Run(); err != nil && d.Reported() {
				return quietExit(exit.Code(err))
			}
			return err
		},
	}
	f.add(cmd)
	own := pflag.NewFlagSet("mount", pflag.ContinueOnError)
	own.Var((*count)(&f.config.Node), "node", "this node's index, from 0 (default: the launcher's)")
	own.StringVar(&nodelist, "nodelist", "", "take --node and --nodes from a Slurm host `LIST`, such as n[01-04,07]")
	allowEnv(own)
	cmd.Flags().AddFlagSet(own)
	cmd.Flags().StringVar(&f.config.Run, "run", "", "set by lexfs run for the daemons that it supervises")
	cmd.Flags().StringVar(&f.config.Namespace, "namespace", "never", "likewise")
	cmd.Flags().BoolVar(&f.config.FailFast, "fail-fast", false, "likewise")
	cmd.Flag("run").Hidden, cmd.Flag("namespace").Hidden, cmd.Flag("fail-fast").Hidden = true, true, true
	return cmd
}

// identify takes from the host list, and then from the launcher, what the flags leave out.
func identify(c *daemon.Config, given func(flag string) bool, nodelist string) error {
	id, launched := site.Identify(os.Getenv)
	if !launched {
		id = site.Identity{Job: os.Getenv("SLURM_JOB_ID"), Node: -1}
	}
	if given("nodelist") {
		var err error
		id.Node, id.Nodes, err = site.FromNodelist(nodelist, site.NodeName())
		if err != nil {
			return exit.Errorf(exit.Usage, "--nodelist: %w", err)
		}
	}
	if !given("nodes") {
		if c.Nodes = id.Nodes; c.Nodes == 0 && (launched || c.Node > 0) {
			return exit.Errorf(exit.Usage, "nothing says how many nodes the job has: give --nodes")
		}
		c.Nodes = max(c.Nodes, 1)
	}
	// A launcher may have started several jobs of one node each.
	if !given("node") && c.Nodes > 1 {
		if c.Node = id.Node; c.Node < 0 {
			return exit.Errorf(exit.Usage, "no launcher says which of the %d nodes this is: give --node, or set LEXFS_NODE", c.Nodes)
		}
	}
	if !given("job") {
		if c.Job = cmp.Or(id.Job, "default"); c.Nodes == 1 {
			c.Job = fmt.Sprintf("%s-%s", cmp.Or(id.Job, "local"), strings.ToLower(rand.Text()[:8]))
		}
	}
	return nil
}

// arguments checks the number of arguments, and names the first that is missing or empty.
func arguments(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		for i, name := range names {
			if i >= len(args) || args[i] == "" {
				return fmt.Errorf("%s is missing", name)
			}
		}
		if len(args) > len(names) {
			return fmt.Errorf("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}
