// Package cluster is where a benchmark runs: its nodes, real or simulated, a scratch directory that they
// all see, and daemons over parts of that directory.
package cluster

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/mountctl"
)

// Config is what the flags of `lexfs run` say.
type Config struct {
	Plan      mountctl.Plan
	Listen    string // with Interface, where real nodes reach this process
	Interface string
	MPI       bool // the interposer was asked for
	MPICC     string
	Fallback  bool // go on without lexfs if it cannot mount
}

// Cluster is a set of nodes and, once opened, a scratch directory.
type Cluster struct {
	Config
	Launcher *site.Launcher // nil if all nodes are on this machine
	Nodes    int

	listen  string
	scratch string // its name within the backing directory
}

const nodeMark = "{node}"

// New finds the nodes. Outside an allocation and without --local-nodes it simulates that many, or with
// 0 takes this machine as the one node.
func New(ctx context.Context, cfg Config, simulate int) (c *Cluster, err error) {
	c = &Cluster{Config: cfg, listen: "127.0.0.1:0"}
	p := &c.Plan
	if p.LocalNodes == 0 {
		if c.Launcher, err = site.Detect(os.Getenv, p.Launcher, p.Nodes, p.CPUs); err != nil {
			return nil, err
		}
	}
	if c.Launcher == nil {
		if simulate > 0 {
			p.LocalNodes = cmp.Or(p.LocalNodes, p.Nodes, simulate)
		}
		c.Nodes = max(p.LocalNodes, 1)
	} else if err := c.findNodes(ctx); err != nil {
		return nil, err
	}
	if strings.Contains(p.Backing, nodeMark) && p.LocalNodes == 0 {
		return nil, exit.Errorf(exit.Usage, "%s has %s, which is for simulated nodes: give --local-nodes", p.Backing, nodeMark)
	}
	p.Backing, err = filepath.Abs(p.Backing)
	return c, err
}

func (c *Cluster) findNodes(ctx context.Context) error {
	if c.Nodes = c.Launcher.Nodes; c.Nodes == 0 { // only the user's launcher knows
		const word = "lexfs-node"
		argv := c.Launcher.Command([]string{"echo", word})
		cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
		cmd.Stderr = os.Stderr
		out, err := cmd.Output()
		if c.Nodes = bytes.Count(out, []byte(word)); err != nil || c.Nodes == 0 {
			return exit.Errorf(exit.Unable, "--launcher does not work: %w", cmp.Or(err, errors.New("it started nothing")))
		}
	}
	addr, err := site.ListenAddr(c.Listen, c.Interface)
	if err != nil {
		return err
	}
	host, _, err := net.SplitHostPort(addr)
	c.listen = net.JoinHostPort(host, "0") // a given port is the daemon's
	return err
}

// Open makes the scratch directory, and checks that every simulated node sees it.
func (c *Cluster) Open(prefix string) error {
	for node := range c.Nodes {
		if info, err := os.Stat(c.Path(node, "")); err != nil || !info.IsDir() {
			return exit.Errorf(exit.Usage, "%s is not a directory: give one that all nodes see", c.Path(node, ""))
		}
	}
	dir, err := os.MkdirTemp(c.Path(0, ""), prefix)
	if err != nil {
		return exit.Errorf(exit.Unable, "cannot make a scratch directory: %w", err)
	}
	c.scratch = filepath.Base(dir)
	for node := range c.Nodes {
		if _, err := os.Stat(c.Path(node, "")); err != nil {
			c.Close()
			return exit.Errorf(exit.Usage, "%s must show the same files for every node: %w", c.Plan.Backing, err)
		}
	}
	return nil
}

// Close removes the scratch directory.
func (c *Cluster) Close() {
	if err := Remove(c.Path(0, "")); err != nil {
		c.Plan.Log.Warn().Msgf("cannot remove the scratch directory: %v", err)
	}
}

// Remove deletes a tree, even one with read-only directories.
func Remove(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	_ = filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700) // what stays is reported below
		}
		return nil
	})
	return os.RemoveAll(dir)
}

// Path is a name within the scratch directory, as a node sees it.
func (c *Cluster) Path(node int, name string) string {
	return filepath.Join(strings.ReplaceAll(c.Plan.Backing, nodeMark, strconv.Itoa(node)), c.scratch, name)
}

// Free is the room left in the backing directory, or 0 if it will not tell.
func (c *Cluster) Free() int64 {
	var fs unix.Statfs_t
	if unix.Statfs(c.Path(0, ""), &fs) != nil {
		return 0
	}
	return int64(fs.Bavail) * fs.Bsize
}

// Narrow is the same cluster with only its first nodes.
func (c *Cluster) Narrow(nodes int) (_ *Cluster, err error) {
	narrow := *c
	switch narrow.Nodes = nodes; {
	case nodes == c.Nodes:
	case c.Launcher == nil:
		narrow.Plan.LocalNodes, narrow.Plan.Nodes = nodes, 0
	case c.Plan.Launcher != "" && !strings.Contains(c.Plan.Launcher, "{nodes}"):
		err = exit.Errorf(exit.Usage, "a scan needs {nodes} in --launcher, to use fewer of them")
	default:
		narrow.Plan.Nodes = nodes
		narrow.Launcher, err = site.Detect(os.Getenv, c.Plan.Launcher, nodes, c.Plan.CPUs)
	}
	return &narrow, err
}

// Through is the same cluster for nodes that see the scratch directory as dir/0, dir/1 and so on.
func (c *Cluster) Through(dir string) *Cluster {
	through := *c
	through.Plan.Backing, through.scratch = filepath.Join(dir, nodeMark), ""
	return &through
}

// Ranks places the ranks of a shape on the nodes.
func (c *Cluster) Ranks(shape lattice.Shape) ranks.Config {
	return ranks.Config{Shape: shape, Nodes: c.Nodes, Launcher: c.Launcher, Listen: c.listen, Dir: c.Path(0, "")}
}
