package lustre

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/size"
	"github.com/lexfs/lexfs/layout"
)

// ErrNotLustre is Describe's answer on any other filesystem.
var ErrNotLustre = errors.New("not a Lustre filesystem")

// Describe says how a directory is striped and what the job's new files in it would get. The advice is
// empty unless that will slow the job.
func Describe(dir string, s Striping) (found, advice string, err error) {
	return describeDir(Linux{}, dir, s)
}

func describeDir(k Kernel, dir string, s Striping) (found, advice string, err error) {
	fd, err := k.Openat(unix.AT_FDCWD, dir, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", "", &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	defer unix.Close(fd)
	lustre := Probe(k, fd, s)
	if lustre == nil {
		return "", "", ErrNotLustre
	}
	found = "Lustre"
	if lustre.osts > 0 {
		found += fmt.Sprintf(" with %d OSTs", lustre.osts)
	}
	l, err := defaultLayout(k, fd)
	if err != nil {
		return fmt.Sprintf("%s; the directory's layout cannot be used (%v)", found, err),
			"write to a directory with an ordinary layout, or remove this one's with `lfs setstripe -d`", nil
	}
	found += "; the directory's layout is " + describe(l.components)
	if why := s.whyKeep(l, lustre.root); why != "" {
		found += "; new files keep it, because " + why
	} else {
		l.components = s.request(l)
		found += "; new files get " + describe(l.components)
	}
	return found, s.advise(l, lustre.osts), nil
}

// advise looks at where a file of a gigabyte for each node would put its last bytes.
func (s Striping) advise(l lov, osts int) string {
	last := l.components[len(l.components)-1]
	if last.end != endOfFile {
		return fmt.Sprintf("writes past %s will fail: give the layout a last component with `lfs setstripe -E -1`", size.Format(last.end))
	}
	off := int64(s.Nodes) << 30
	for _, c := range l.components {
		if objects := cmp.Or(c.count, 1); c.start <= off && off < c.end && objects < min(s.Nodes, layout.MaxStripes, cmp.Or(osts, maxCount)) {
			return fmt.Sprintf("%d nodes would write large files to only %s, with O_DIRECT: pass --stripe-count %d",
				s.Nodes, stripes(objects), min(s.Nodes, layout.MaxStripes))
		}
	}
	return ""
}

func describe(components []component) string {
	parts := make([]string, len(components))
	for i, c := range components {
		text := stripes(c.count)
		if c.size > 0 {
			text += " of " + size.Format(c.size)
		}
		if c.pool != "" {
			text += fmt.Sprintf(" in pool %q", c.pool)
		}
		if c.onMDT {
			text = "the metadata server"
		}
		if c.end != endOfFile {
			text += " up to " + size.Format(c.end)
		}
		parts[i] = text
	}
	return strings.Join(parts, ", then ")
}

func stripes(count int) string {
	switch {
	case count == 0:
		return "the default number of stripes"
	case count == 1:
		return "1 stripe"
	case count == allOSTs:
		return "each OST's 1 stripe"
	case count > maxCount:
		return fmt.Sprintf("each OST's %d stripes", allOSTs-count+1)
	}
	return fmt.Sprintf("%d stripes", count)
}
