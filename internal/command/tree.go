package command

import (
	"syscall"
	"time"

	"github.com/prometheus/procfs"
)

// killGrace is how long a command that is being ended has between SIGTERM and SIGKILL.
const killGrace = 10 * time.Second

// endTree ends a process and its descendants. A script's shell would not pass a signal on to its launcher, and
// the process group is shared with the daemons.
func endTree(root int) {
	tree := map[int]uint64{} // each process's start time, which tells it from a later one with its id
	for deadline := time.Now().Add(killGrace); ; time.Sleep(50 * time.Millisecond) {
		late, living := time.Now().After(deadline), 0
		stats := processes()
		var visit func(p procfs.ProcStat)
		visit = func(p procfs.ProcStat) {
			_, known := tree[p.PID]
			tree[p.PID] = p.Starttime
			if living++; late {
				_ = syscall.Kill(p.PID, syscall.SIGKILL) // it may have just ended
			} else if !known {
				_ = syscall.Kill(p.PID, syscall.SIGTERM) // likewise
			}
			for _, child := range stats {
				if _, known := tree[child.PID]; child.PPID == p.PID && !known {
					visit(child)
				}
			}
		}
		first := len(tree) == 0
		for _, p := range stats {
			if start, known := tree[p.PID]; known && start == p.Starttime || first && p.PID == root {
				visit(p)
			}
		}
		if living == 0 || late {
			return
		}
	}
}

// processes lists those that have not ended.
func processes() (stats []procfs.ProcStat) {
	all, _ := procfs.AllProcs() // lexfs cannot have mounted without /proc
	for _, p := range all {
		if stat, err := p.Stat(); err == nil && stat.State != "Z" {
			stats = append(stats, stat)
		}
	}
	return stats
}
