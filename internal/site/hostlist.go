package site

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// These keep a mistyped range from filling the memory.
const (
	maxHosts    = 1 << 17
	maxHostName = 255
)

var errTooManyHosts = fmt.Errorf("it names more than %d hosts", maxHosts)

// FromNodelist finds hostname in a Slurm host list such as n[01-04,07],login1.
// Either side may leave out the domain.
func FromNodelist(list, hostname string) (node, nodes int, err error) {
	hosts, err := expandHosts(list)
	if err != nil {
		return 0, 0, fmt.Errorf("host list %q: %w; write it like n[01-04,07]", list, err)
	}
	node = slices.IndexFunc(hosts, func(h string) bool { return strings.EqualFold(h, hostname) })
	if node < 0 {
		node = slices.IndexFunc(hosts, func(h string) bool {
			return strings.EqualFold(shortName(h), hostname) || strings.EqualFold(h, shortName(hostname))
		})
	}
	if node < 0 {
		return 0, 0, fmt.Errorf("this host, %q, is not in the host list %q: give --node and --nodes instead", hostname, list)
	}
	return node, len(hosts), nil
}

func shortName(host string) string {
	name, _, _ := strings.Cut(host, ".")
	return name
}

// expandHosts lists each host once, in order of first mention.
func expandHosts(list string) ([]string, error) {
	inside := false
	patterns := strings.FieldsFunc(list, func(r rune) bool {
		inside = r == '[' || inside && r != ']'
		return !inside && (r == ',' || unicode.IsSpace(r))
	})
	var hosts []string
	seen, mentions := map[string]bool{}, 0
	for _, pattern := range patterns {
		names, err := expandPattern(pattern)
		if err != nil {
			return nil, err
		}
		if mentions += len(names); mentions > maxHosts {
			return nil, errTooManyHosts
		}
		for _, name := range names {
			if !seen[name] {
				seen[name] = true
				hosts = append(hosts, name)
			}
		}
	}
	if len(hosts) == 0 {
		return nil, errors.New("it is empty")
	}
	return hosts, nil
}

// expandPattern expands one name's brackets; the last varies fastest.
func expandPattern(pattern string) ([]string, error) {
	names := []string{""}
	for pattern != "" {
		text, rest, opened := strings.Cut(pattern, "[")
		ranges, rest, closed := strings.Cut(rest, "]")
		if opened != closed || strings.Contains(text, "]") {
			return nil, errors.New("its brackets do not match")
		}
		numbers := []string{""}
		if opened {
			var err error
			if numbers, err = expandRanges(ranges); err != nil {
				return nil, err
			}
		}
		if len(names)*len(numbers) > maxHosts {
			return nil, errTooManyHosts
		}
		var longer []string
		for _, name := range names {
			for _, n := range numbers {
				if len(name)+len(text)+len(n) > maxHostName {
					return nil, fmt.Errorf("a name is longer than %d bytes", maxHostName)
				}
				longer = append(longer, name+text+n)
			}
		}
		names, pattern = longer, rest
	}
	return names, nil
}

// expandRanges expands "01-04,07". The low end of a range gives the padding.
func expandRanges(ranges string) ([]string, error) {
	var numbers []string
	for span := range strings.SplitSeq(ranges, ",") {
		from, to, isRange := strings.Cut(strings.TrimSpace(span), "-")
		if !isRange {
			to = from
		}
		low, lowErr := strconv.ParseUint(from, 10, 63)
		high, highErr := strconv.ParseUint(to, 10, 63)
		if lowErr != nil || highErr != nil || high < low || len(from) > maxHostName {
			return nil, fmt.Errorf("%q is not a number or a rising range", span)
		}
		if high-low+uint64(len(numbers)) >= maxHosts {
			return nil, errTooManyHosts
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(from), n))
		}
	}
	return numbers, nil
}

// readHosts lists each host of a node file once. Such a file has a line for each rank or each host, which
// begins with the host's name.
func readHosts(nodeFile string) ([]string, error) {
	text, err := os.ReadFile(nodeFile)
	if err != nil {
		return nil, err
	}
	var hosts []string
	for line := range strings.Lines(string(text)) {
		if words := strings.Fields(line); len(words) > 0 {
			hosts = append(hosts, words[0])
		}
	}
	if len(hosts) == 0 {
		return nil, fmt.Errorf("%s is empty", nodeFile)
	}
	return distinct(hosts), nil
}

func distinct(hosts []string) []string { return slices.Compact(slices.Sorted(slices.Values(hosts))) }
