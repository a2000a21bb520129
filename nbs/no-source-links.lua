-- nbdev links each symbol to its source in the public repository, and the project has no address yet.
function Link(link)
  if link.target:match("/blob/main/") then
    return {}
  end
end
