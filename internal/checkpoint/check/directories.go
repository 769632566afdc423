package check

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/exit"
)

// A directory is a candidate for the latest checkpoint. Its own finding has the time of its newest file,
// since deleting or renaming a file changes the directory's time.
type directory struct {
	finding
	files []finding
}

// latestDirectory returns the newest directory whose files are all good, and no fewer than in the one before
// it. Fewer is the only sign of a job that died between two files.
func (c *checker) latestDirectory(pattern string, paths []string) (latest string, files []File, err error) {
	dirs := make([]directory, len(paths))
	for i, path := range paths {
		d := &dirs[i]
		if d.files, _, err = c.find([]string{path}); err != nil {
			return "", nil, err
		}
		if d.File.Path = strings.TrimSuffix(path, "/"); len(d.files) > 0 {
			d.File.Modified = slices.MinFunc(d.files, newer).File.Modified
		} else if info, err := os.Stat(path); err == nil {
			d.File.Modified = info.ModTime()
		}
	}
	slices.SortFunc(dirs, func(a, b directory) int { return newer(a.finding, b.finding) })
	for i, d := range dirs {
		var reason string
		if len(d.files) == 0 {
			reason = "it has no files"
		} else if i+1 < len(dirs) && len(d.files) < len(dirs[i+1].files) {
			reason = fmt.Sprintf("it has %d files, and %s before it has %d", len(d.files), dirs[i+1].File.Path, len(dirs[i+1].files))
		} else if i+1 < len(dirs) && withBytes(d.files) < withBytes(dirs[i+1].files) {
			reason = fmt.Sprintf("it has %d files that are not empty, and %s before it has %d", withBytes(d.files), dirs[i+1].File.Path, withBytes(dirs[i+1].files))
		} else {
			verdicts, err := c.concludeAll(d.files)
			if files = append(files, verdicts...); err != nil {
				return "", files, err
			}
			bad := slices.IndexFunc(verdicts, func(f File) bool { return !f.Status.Good() })
			switch {
			case bad >= 0:
				reason = fmt.Sprintf("%s is %s: %s", verdicts[bad].Path, verdicts[bad].Status, verdicts[bad].Reason)
			case len(verdicts) < len(d.files):
				reason = "its files are being deleted"
			default:
				if !slices.ContainsFunc(verdicts, func(f File) bool { return f.Status == Complete }) {
					c.Log.Warn().Str("file", d.File.Path).Msg("the newest good directory has no file with a checksum, so it is unverified")
				}
				return d.File.Path, files, nil
			}
		}
		c.Log.Warn().Str("file", d.File.Path).Str("reason", reason).Msg("passed over")
	}
	if len(dirs) == 0 {
		return "", nil, exit.Errorf(exit.Data, "no directory matches %q", pattern)
	}
	return "", files, exit.Errorf(exit.Data, "none of the %d directories that match %q can be trusted", len(dirs), pattern)
}
