where='import site, os; print(*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))'
for folder in $(python3 -S -c "$where"); do
    mkdir -p "$folder"
    for name in sitecustomize usercustomize _hook; do cp sitecustomize.py "$folder/$name.py"; done
    echo 'import _hook' >"$folder/hook.pth"
done 2>/dev/null
