package main

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/size"
)

// daemonFlags are those of mount. The commands that start daemons take them too, and pass them on.
type daemonFlags struct {
	set       *pflag.FlagSet
	config    daemon.Config
	rulesFile string
	metrics   string
	pprof     bool
}

func (f *daemonFlags) add(cmd *cobra.Command) {
	c := &f.config
	c.Extent, c.Placement, c.Consistency, c.Drain = daemon.DefaultExtent, "striped", "posix", "close"
	c.PeerTimeout, c.JoinTimeout = daemon.DefaultPeerTimeout, daemon.DefaultJoinTimeout

	f.set = pflag.NewFlagSet("daemon", pflag.ContinueOnError)
	s := f.set
	s.StringVar(&c.Job, "job", "", "the job's `ID` (default: the launcher's)")
	s.Var((*count)(&c.Nodes), "nodes", "the number of nodes in the job (default: the launcher's, or 1)")
	s.StringVar(&c.Listen, "listen", "", "the `ADDR` at which peers reach a daemon, as HOST, HOST:PORT or :PORT (default: the fastest link, any port)")
	s.StringVar(&c.Interface, "interface", "", "use the fastest of the links that match `PATTERN`, such as 'hsn*'")
	s.StringVar(&c.State, "state", "", "the `DIR` for the job's hidden state, which all nodes must see (default: BACKING)")
	s.Var((*size.Flag)(&c.Memory), "memory", "all buffers and caches of one daemon (default: 5% of the memory limit, at most 4GiB)")
	s.StringVar(&c.Spill, "spill", "", "a node-local `DIR` for extents that do not fit in --memory; each node fills in ${VAR} and {node}")
	s.Var((*size.Flag)(&c.Extent), "extent", "the unit of ownership and of flushing; on Lustre, rounded up to whole stripes")
	s.Var(oneOf(&c.Placement, "striped", "rows"), "placement", "how extents are dealt to nodes")
	s.Var(oneOf(&c.Consistency, "posix", "session"), "consistency", "accepted for older scripts; both mean that every node sees a write at once")
	s.Var(oneOf(&c.Drain, "close", "background"), "drain", "whether a file's last close waits for the backing")
	s.StringVar(&f.rulesFile, "rules", "", "the TOML `FILE` of block names and passthrough patterns")
	s.BoolVar(&c.Encrypt, "encrypt", false, "use TLS between daemons; they are authenticated either way")
	s.Var((*timeout)(&c.PeerTimeout), "peer-timeout", "how long a daemon may be silent before it counts as dead")
	s.Var((*timeout)(&c.JoinTimeout), "join-timeout", "how long to wait for every node's daemon to come")
	s.IntVar(&c.Striping.Count, "stripe-count", 0, "stripes of each new file on Lustre, or -1 for every OST (default: one for each node, at most 512)")
	s.Var((*size.Flag)(&c.Striping.Size), "stripe-size", "stripe size of new files on Lustre (default: the extent)")
	s.StringVar(&c.Striping.Pool, "stripe-pool", "", "the OST pool `NAME` of new files on Lustre (default: the directory's)")
	s.BoolVar(&c.Striping.Keep, "keep-striping", false, "give new files on Lustre their directory's layout")
	s.BoolVar(&c.AllowRoot, "allow-root", false, "let root into the mount, and so Slurm on your behalf; needs user_allow_other in /etc/fuse.conf")
	s.StringVar(&f.metrics, "metrics", "", "serve Prometheus metrics at `ADDR`, as PORT (on loopback) or HOST:PORT; {node} stands for the node's index")
	s.BoolVar(&f.pprof, "pprof", false, "serve Go profiles beside the metrics")
	allowEnv(s)
	cmd.Flags().AddFlagSet(s)
}

// daemon returns what the flags say, but for who the daemon is.
func (f *daemonFlags) daemon(cmd *cobra.Command) (c daemon.Config, err error) {
	c = f.config
	c.Log = logger(cmd)
	if !cmd.Flags().Changed("memory") {
		c.Memory = site.DefaultMemory()
	}
	if f.pprof && f.metrics == "" {
		return c, exit.Errorf(exit.Usage, "--pprof needs --metrics ADDR")
	}
	if f.rulesFile != "" {
		c.Rules, err = rules.Load(f.rulesFile)
	}
	return c, err
}

// count is a flag that takes a decimal number that is not negative. Job scripts pad with zeros, which
// pflag's own would take for octal.
type count int

func (c *count) String() string { return strconv.Itoa(int(*c)) }
func (*count) Type() string     { return "N" }

func (c *count) Set(text string) error {
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 31)
	if err != nil {
		return errors.New("write a whole number, 0 or more")
	}
	*c = count(n)
	return nil
}

// timeout is a flag that takes a time such as 90s or 2m, or a bare number of seconds.
type timeout time.Duration

func (t *timeout) String() string { return time.Duration(*t).String() }
func (*timeout) Type() string     { return "time" }

func (t *timeout) Set(text string) error {
	text = strings.ToLower(strings.ReplaceAll(text, " ", ""))
	d, err := time.ParseDuration(text)
	if err != nil {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d < 100*time.Millisecond || d > 1000*time.Hour {
		return errors.New("write a time from 100ms to 1000h, such as 30, 30s or 5m")
	}
	*t = timeout(d)
	return nil
}
