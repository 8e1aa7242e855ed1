# Converts every folder and GGUF file in SRC into OUT/<name>. In a Makefile of your own:
#
#   include $(shell normalize-ckpt --make-fragment)
#
#   make -j4 convert SRC=models OUT=served TP=2 FLAGS='--dtype float16'
#
# `convert/<name>` does one. No rule goes by file times: the tool is always asked, since it knows
# whether an output is whole and made from these inputs and options.
NORMALIZE_CKPT ?= normalize-ckpt
SRC ?= models
OUT ?= served
TP ?= 1
PP ?=
FLAGS ?=

ckpt.quote = '$(subst ','\'',$(1))'
ckpt.src = $(call ckpt.quote,$(SRC))

# A file's name must be code to neither make nor the shell, so odd bytes travel as +ooo, in octal.
ckpt.names := $(shell cd -- $(ckpt.src) >/dev/null 2>&1 && for entry in */ *.gguf; do \
  case "$$entry" in (*-00001-of-?????.gguf) ;; (*-?????-of-?????.gguf|lost+found/) continue;; esac; \
  [ -e "$$entry" ] && printf '%s\000' "$${entry%/}"; \
done | od -An -v -tu1 | LC_ALL=C awk '{ for (i = 1; i <= NF; i++) { c = sprintf("%c", $$i); \
  printf "%s", ($$i == 0 ? " " : c ~ /[A-Za-z0-9._-]/ ? c : sprintf("+%03o", $$i)) } }')
CONVERSIONS := $(addprefix convert/,$(ckpt.names))

ckpt.goal := $(.DEFAULT_GOAL)
.PHONY: convert $(CONVERSIONS)

convert: $(CONVERSIONS)
	@$(if $^,:,printf '%s holds no folder or GGUF file\n' $(ckpt.src) >&2; exit 2)

# --force is passed only where a dry run finds an older output that nobody has edited.
$(CONVERSIONS): convert/%:
	@entry=$$(printf '/$(subst +,\,$*)/'); entry=$${entry%/}; name=$$entry; \
	if [ -f $(ckpt.src)"$$entry" ]; then \
	  name=$${entry%.gguf}; name=$${name%-00001-of-?????}; \
	  if [ -d $(ckpt.src)"$$name" ]; then \
	    echo '$*: a folder has the same name, and would get the same output' >&2; exit 2; \
	  fi; \
	fi; \
	set -- --tp $(call ckpt.quote,$(TP)) $(if $(PP),--pp $(call ckpt.quote,$(PP))) $(FLAGS) \
	  -- $(ckpt.src)"$$entry" $(call ckpt.quote,$(OUT))"$$name"; \
	case $$($(NORMALIZE_CKPT) convert --dry-run "$$@" 2>&1 >/dev/null) in \
	  (*'fix: pass --force to replace it') set -- --force "$$@";; \
	esac; \
	$(NORMALIZE_CKPT) convert "$$@"

.DEFAULT_GOAL := $(ckpt.goal)
