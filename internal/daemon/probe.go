package daemon

import (
	"context"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/state"
)

// Daemons know a file by its inode number, which picks its home. Nodes that numbered one file differently
// would each keep a version of their own, and overwrite each other's bytes. So node 0 names some files at
// joining, and every other node checks that it sees them under the same numbers.

// makeProbes is node 0's part. The files lie in the backing directory, wherever the job's state is.
func (d *Daemon) makeProbes() (remove func(), err error) {
	attempt, removeAttempt := d.attempt, func() {}
	if d.cfg.Nodes == 1 {
		return removeAttempt, nil
	}
	if d.files.Path() != d.top.Path() {
		if attempt, err = state.Begin(d.files, d.cfg.Job); err != nil {
			d.hello.Probes = existingProbes(d.files) // the directory is probably read-only
			return removeAttempt, nil
		}
		removeAttempt = func() { attempt.Remove(); _ = attempt.Close() }
	}
	var removeFiles func()
	d.hello.Probes, removeFiles, err = attempt.MakeProbes()
	return func() { removeFiles(); removeAttempt() }, err
}

// existingProbes picks the first few names in a directory.
func existingProbes(dir *backing.Dir) (probes []state.Probe) {
	listing, err := os.Open(dir.Path())
	if err != nil {
		return nil
	}
	defer listing.Close()
	names, _ := listing.Readdirnames(8) // in an empty directory that cannot be written, no file can go wrong
	for _, name := range names {
		if st, err := dir.Stat(name); err == nil && !strings.HasPrefix(name, ".") { // hidden names come and go
			probes = append(probes, state.Probe{Name: name, Ino: st.Ino})
		}
	}
	return probes
}

// checkProbes is the other nodes' part. It goes through the files backwards, so that a client which numbers
// files as it meets them cannot follow node 0's.
func (d *Daemon) checkProbes(ctx context.Context) error {
	for _, p := range slices.Backward(d.hello.Probes) {
		st, err := d.files.Stat(p.Name)
		// A client may remember for a moment that a name did not exist.
		for pace := (backoff{time.Now()}); err != nil && ctx.Err() == nil && time.Since(pace.start) < staleGrace; {
			<-pace.next()
			for dir := p.Name; dir != "."; {
				dir = path.Dir(dir)
				_, _ = d.files.Stat(dir) // this only refreshes the client's cache
			}
			st, err = d.files.Stat(p.Name)
		}
		switch {
		case err != nil:
			return fmt.Errorf("node %d (%s) does not see node 0's files in %s (%w); the backing directory must be one directory that all nodes share",
				d.cfg.Node, site.Hostname(), d.files.Path(), err)
		case st.Ino != p.Ino:
			return fmt.Errorf("node %d (%s) and node 0 see one file in %s under different inode numbers, %d and %d, so they could not tell that "+
				"they share a file; mount the backing filesystem so that it shows the server's inode numbers (use_ino, serverino), or choose another",
				d.cfg.Node, site.Hostname(), d.files.Path(), st.Ino, p.Ino)
		}
	}
	return nil
}
