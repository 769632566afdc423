// Package daemon is the life of one node's daemon, and the calls by which others control it.
//
//	join.go        node 0 publishes its address (rendezvous.go); the others call it, and all learn every address
//	daemon.go      each node builds its engine and mounts
//	control.go     sync, unmount and status arrive through the mount itself
//	alerts.go      node 0 prints each problem once for the whole job
//	leave.go       all stop, then all sync, then all exit; barrier.go keeps them in step, whoever has died
//	supervisor.go  the calls that `lexfs run` makes
package daemon

import (
	"errors"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/size"
	"github.com/lexfs/lexfs/internal/state"
	"github.com/lexfs/lexfs/internal/version"
	"github.com/lexfs/lexfs/shuffle"
)

// Defaults and limits.
const (
	DefaultExtent      = 4 << 20
	DefaultPeerTimeout = 10 * time.Second
	DefaultJoinTimeout = time.Minute

	// MaxNodes keeps the list of addresses within one message.
	MaxNodes = 16384
)

// Config describes one daemon.
type Config struct {
	Backing, Mountpoint, State string // {node} in these stands for Node
	Spill                      string // with {node} and ${VAR} yet to be filled in
	Job                        string
	Node, Nodes                int
	Listen, Interface          string
	Memory, Extent             int64
	Placement                  string // striped or rows
	Consistency                string // posix or session, which mean the same
	Drain                      string // close or background
	Rules                      *rules.Rules
	Encrypt, AllowRoot         bool
	PeerTimeout, JoinTimeout   time.Duration
	Striping                   lustre.Striping // Nodes, Extent and Log are filled in
	Log                        zerolog.Logger

	// Run names the `lexfs run` that has started this daemon. Signals then do not stop it, and it
	// leaves when its standard input ends.
	Run string

	// Namespace says when to mount in a user namespace: always, never, or with auto where fusermount3 cannot
	// mount. It needs Run, since only the commands of `lexfs run` enter the namespace.
	Namespace string

	// FailFast says that `lexfs run` wants to hear of the first failure.
	FailFast bool

	// BatchLog is where Log writes, unless that is a terminal. Under Run, each problem gets a plain line there too.
	BatchLog io.Writer
}

// Check refuses settings that no job could run with.
func (c *Config) Check() error {
	if err := state.CheckJob(c.Job); err != nil {
		return exit.Errorf(exit.Usage, "--job %q: %w", c.Job, err)
	}
	switch {
	case c.Nodes < 1 || c.Nodes > MaxNodes:
		return exit.Errorf(exit.Usage, "a job has 1 to %d nodes, not %d", MaxNodes, c.Nodes)
	case c.Node < 0 || c.Node >= c.Nodes:
		return exit.Errorf(exit.Usage, "--node %d is not in a job of %d: nodes count from 0 to %d", c.Node, c.Nodes, c.Nodes-1)
	}
	if err := errors.Join(shuffle.CheckBudget(c.Memory, c.Extent), c.striping().Check()); err != nil {
		return exit.Errorf(exit.Usage, "%w", err)
	}
	return nil
}

// spillDir returns this node's spill directory, or "" if it has none.
func (c *Config) spillDir() (dir string, err error) {
	dir = os.Expand(mounts.ForNode(c.Spill, c.Node), func(name string) string {
		value := os.Getenv(name)
		if value == "" {
			err = exit.Errorf(exit.Usage, "--spill %q: %q is not set on node %d", c.Spill, name, c.Node)
		}
		return value
	})
	if dir == "" {
		return "", err
	}
	return mounts.Absolute(dir), err
}

func (c *Config) striping() lustre.Striping {
	s := c.Striping
	s.Nodes, s.Extent, s.Log = c.Nodes, c.Extent, c.Log
	return s
}

// sharedSettings returns the values that must be the same on all nodes, by the name that the user knows them by.
func (c *Config) sharedSettings() map[string]string {
	extent := size.Flag(c.Extent)
	digest := c.Rules.Digest()
	if digest == "" {
		digest = "none"
	}
	return map[string]string{
		settingVersion: version.String(),
		"--nodes":      strconv.Itoa(c.Nodes),
		settingEncrypt: strconv.FormatBool(c.Encrypt),
		"--extent":     extent.String(),
		"--placement":  c.Placement,
		"--drain":      c.Drain,
		"--rules":      digest,
	}
}

const (
	settingVersion = "lexfs version"
	settingEncrypt = "--encrypt"
)
