package cluster

import (
	"fmt"
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/version"
)

// Setting is where and when a result was taken.
type Setting struct {
	Version    string    `json:"version"`
	Started    time.Time `json:"started"`
	Host       string    `json:"host"`
	Kernel     string    `json:"kernel"`
	Cores      int       `json:"cores"`
	Directory  string    `json:"directory"`
	Filesystem string    `json:"filesystem"`
	Nodes      int       `json:"nodes"`
	Simulated  bool      `json:"simulated"`
	Flags      []string  `json:"daemon_flags"`
}

// Setting describes the cluster now.
func (c *Cluster) Setting() Setting {
	var machine unix.Utsname
	_ = unix.Uname(&machine) // fails only for a bad address
	return Setting{
		Version: version.String(), Started: time.Now().Truncate(time.Second), Cores: runtime.NumCPU(),
		Host: unix.ByteSliceToString(machine.Nodename[:]), Kernel: unix.ByteSliceToString(machine.Release[:]),
		Directory: c.Plan.Backing, Filesystem: filesystem(c.Path(0, "")),
		Nodes: c.Nodes, Simulated: c.Plan.LocalNodes > 0, Flags: append([]string{}, c.Plan.Flags...),
	}
}

func filesystem(dir string) string {
	var st unix.Stat_t
	if mounts, err := procfs.GetMounts(); err == nil && unix.Stat(dir, &st) == nil {
		for _, m := range mounts {
			if m.MajorMinorVer == fmt.Sprintf("%d:%d", unix.Major(st.Dev), unix.Minor(st.Dev)) {
				return m.FSType
			}
		}
	}
	return "unknown filesystem"
}

// Facts is the setting for people to read.
func (s Setting) Facts() []page.Fact {
	nodes := fmt.Sprint(s.Nodes)
	if s.Simulated {
		nodes += ", simulated on this machine, whose cores they share"
	}
	facts := []page.Fact{
		{Name: "Run", Value: fmt.Sprintf("%s with lexfs %s", s.Started.Format("2006-01-02 15:04 MST"), s.Version)},
		{Name: "Machine", Value: fmt.Sprintf("%s, %d cores, Linux %s", s.Host, s.Cores, s.Kernel)},
		{Name: "Directory", Value: fmt.Sprintf("%s (%s)", s.Directory, s.Filesystem)},
		{Name: "Nodes", Value: nodes},
	}
	if len(s.Flags) > 0 {
		facts = append(facts, page.Fact{Name: "Daemon flags", Value: strings.Join(s.Flags, " ")})
	}
	return facts
}
