// Package mountctl is the life of a job: its daemons join, mount, serve and leave, and `lexfs run`
// supervises them.
//
//	join.go     node 0 invites through the state directory; the others answer, and all learn the addresses
//	daemon.go   each node puts its engine together and mounts
//	control.go  sync, unmount and status arrive through the mount itself
//	leave.go    all stop, then all sync, then all go; rounds.go keeps them in step, whoever has died
//	job.go      the supervisor, which starts the daemons (launch.go) and the user's command (command.go)
package mountctl

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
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
	Job                        string
	Node, Nodes                int
	Listen, Interface          string
	Memory, Extent             int64
	Placement                  string // striped or rows
	Consistency                string // posix or session
	Drain                      string // close or background
	Rules                      *rules.Rules
	Encrypt, AllowRoot         bool
	PeerTimeout, JoinTimeout   time.Duration
	Striping                   lustre.Striping // Nodes, Extent and Log are filled in
	Log                        zerolog.Logger

	// Run names the `lexfs run` that has started this daemon. Signals then do not stop it, and its
	// standard input is its lifeline.
	Run string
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

func (c *Config) striping() lustre.Striping {
	s := c.Striping
	s.Nodes, s.Extent, s.Log = c.Nodes, c.Extent, c.Log
	return s
}

// terms are the settings that must be the same on all nodes, by the name that the user knows them by.
func (c *Config) terms() map[string]string {
	extent := size.Flag(c.Extent)
	digest := c.Rules.Digest()
	if digest == "" {
		digest = "none"
	}
	return map[string]string{
		termVersion:     version.String(),
		"--nodes":       strconv.Itoa(c.Nodes),
		termEncrypt:     strconv.FormatBool(c.Encrypt),
		"--extent":      extent.String(),
		"--placement":   c.Placement,
		"--consistency": c.Consistency,
		"--drain":       c.Drain,
		"--rules":       digest,
	}
}

const (
	termVersion = "lexfs version"
	termEncrypt = "--encrypt"
)

const nodeMark = "{node}"

func forNode(pattern string, node int) string {
	return strings.ReplaceAll(pattern, nodeMark, strconv.Itoa(node))
}

func hostname() string {
	name, _ := os.Hostname() // only for messages
	return name
}
