package watch

import "testing"

func TestMergeFollowsRenamesAndCountsEachMomentOnce(t *testing.T) {
	files := Merge([]Log{
		{Dirs: []string{".", "new", "done"}, Events: []Event{
			{Span{10, 20}, "tmp", ""}, {Span{26, 26}, "tmp", "out"}, {Span{100, 110}, "tmp", ""}, {Span{111, 111}, "tmp", "out"},
			{Span{200, 203}, "new/f", ""}, {Span{204, 204}, "new", "done"}, {Span{300, 301}, "tmp", ""},
		}},
		{Dirs: []string{"."}, Events: []Event{{Span{12, 14}, "tmp", ""}, {Span{15, 25}, "tmp", ""}}},
	})
	out, inDir := files["out"], files["done/f"]
	if len(files) != 3 || out.Open() != 25 || out.Partial || inDir.Open() != 3 || !inDir.Partial || files["tmp"].Open() != 1 {
		t.Errorf("%+v", files)
	}
}
